"""The example, from a packed tarball, and what a type checker makes of the package."""

import asyncio
import json
import re
import shutil

from support.typescript import ROOT, SOURCE, check_types
from support.waiting import until

EXAMPLE = ROOT / "examples" / "typescript"
PAGE = (ROOT / "docs" / "typescript.md").read_text()


def compiled(node):
    """Under the test's own app name, and with a lease that the next run need not wait long for."""
    code = (EXAMPLE / "shop.mts").read_text()
    own = code.replace('App("shop")', f'App("{node.folder.name}", {{ lease: 2 }})')
    (node.folder / "shop.mts").write_text(own)
    assert check_types(node.folder, "shop.mts", emit=True) == ""
    return node.folder / "shop.mjs"


async def test_the_example_survives_a_lost_reply_and_a_kill_with_one_charge(node):
    shop, provider = compiled(node), node.provider
    provider.faults = ["lose", "hang"]
    first = await node.start(shop)
    await until(lambda: provider.requests == 2)
    await first.kill()

    assert await node.run(shop) == "charges-1"
    assert await node.run(shop) == "charges-1"
    assert provider.effects == [("charges", {"order": "7", "cents": 900})]
    assert provider.requests == 3


async def test_the_example_runs_against_its_own_provider(node):
    provider = await node.start(EXAMPLE / "provider.mjs", PORT="0")
    url = (await provider.says()).partition("=")[2]
    assert await node.run(compiled(node), PROVIDER_URL=url) == "ch_1"
    await provider.says("charged ch_1, and lost the reply")


def test_the_package_needs_nothing_else_and_has_the_version_of_the_project(package):
    manifest = json.loads((package / "node_modules" / "onceward" / "package.json").read_text())
    assert "dependencies" not in manifest
    assert f'\nversion = "{manifest["version"]}"' in (ROOT / "pyproject.toml").read_text()
    assert all(re.fullmatch(r"[\d.]+", pin) for pin in manifest["devDependencies"].values())
    assert not (SOURCE / "package-lock.json").exists()


async def test_the_types_tell_the_truth_and_the_manual_compiles(node):
    first, *blocks = re.findall(r"```ts\n(.*?)```", PAGE, re.S)
    assert first == (EXAMPLE / "shop.mts").read_text()
    given = """
        declare const model: any;
        declare const provider: Record<string, (...args: unknown[]) => Promise<string>> & any;
    """
    (node.folder / "page.mts").write_text("\n".join([given, first, blocks[0]]))
    for number, block in enumerate(blocks[1:]):
        app = 'declare const app: import("onceward").App;'
        (node.folder / f"block{number}.mts").write_text(given + app + block)
    shutil.copy(ROOT / "tests" / "typescript" / "types.mts", node.folder)
    files = [path.name for path in node.folder.glob("*.mts")]
    assert await asyncio.to_thread(check_types, node.folder, *files) == ""
