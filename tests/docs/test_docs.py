"""The docs name only what exists: pages, anchors, commands, options and Python names."""

import ast
import dataclasses
import inspect
import re
import runpy
import typing
from pathlib import Path
from textwrap import dedent

import pytest
import typer
from support import guide
from support.paths import ROOT

import onceward as ow
from onceward._cli import cli

DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.rglob("*.md"), *(ROOT / "examples").rglob("*.md")])
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.S | re.M)
OWNERS = {"ow": ow, "app": ow.App("docs")}
COMMANDS = typer.main.get_command(cli)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def read(page):
    return page.read_text(encoding="utf-8")


def prose(page):
    return FENCE.sub("", read(page))


def spans(page):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]


def blocks(page, *languages):
    return [dedent(code) for language, code in FENCE.findall(read(page)) if language in languages]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield ((page.parent / path).resolve() if path else page), anchor


def keywords(function):
    """Those that it takes, with `**options: Unpack[...]` spelled out."""
    names = set()
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            names |= typing.get_args(parameter.annotation)[0].__annotations__.keys()
        else:
            names.add(name)
    return names


def ours(node):
    """What `ow.NAME` or `app.NAME` stands for. It raises if there is no such name."""
    match node:
        case ast.Attribute(value=ast.Name(id=owner), attr=name) if owner in OWNERS:
            return getattr(OWNERS[owner], name)


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in links(page):
        assert path.exists(), path
        assert not anchor or anchor in anchors(path), f"{path}#{anchor}"


def test_the_index_lists_every_page():
    listed = {path for path, _ in links(DOCS / "README.md")}
    assert set(DOCS.rglob("*.md")) - listed <= {DOCS / "README.md"}


def test_each_page_of_the_guide_is_checked_and_ends_with_a_link_to_the_next():
    assert guide.PAGES and set(guide.PAGES) <= set(PAGES)
    for page, following in zip(guide.PAGES, [*guide.PAGES[1:], DOCS / "limits.md"], strict=True):
        assert read(page).splitlines()[-1].startswith("Next: "), page
        assert list(links(page))[-1] == (following, ""), page


@each_page
def test_python_compiles_and_uses_names_and_options_that_exist(page):
    for code in blocks(page, "python"):
        compile(code, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        for node in ast.walk(ast.parse(code)):
            ours(node)
            if isinstance(node, ast.Call) and (function := ours(node.func)):
                assert {given.arg for given in node.keywords} <= keywords(function), code
    for span in spans(page) if page.name != "typescript.md" else ():
        for owner, name in re.findall(r"(?<![\w.:/])(ow|app)\.(\w+)", span):
            assert hasattr(OWNERS[owner], name), span


@each_page
def test_commands_and_their_options_exist(page):
    lines = [line for code in blocks(page, "", "sh", "console") for line in code.splitlines()]
    for line in [*lines, *spans(page)]:
        if not (found := re.match(r"(?:\$ |sudo |\w+=\S+ )*onceward ([a-z].*)", line)):
            continue
        words, command = re.split(r" -- | #", found[1])[0].split(), COMMANDS
        while hasattr(command, "commands") and words:
            names = re.split(r"\\?\|", words.pop(0))
            assert set(names) <= command.commands.keys(), line
            command = command.commands[names[0]]
        options = {name for p in command.params for name in (*p.opts, *p.secondary_opts)}
        assert set(re.findall(r"--[a-z][a-z-]*", " ".join(words))) <= options | {"--help"}, line


@each_page
def test_nothing_is_installed_by_the_name_of_the_project(page):
    assert not re.search(r"onceward\[|install ['\"]?onceward", read(page))


def test_the_reference_has_every_command():
    listed = re.findall(r"^\| \[`([a-z-]+).*", read(DOCS / "commands.md"), re.M)
    beside = re.findall(r", \[`([a-z-]+)", read(DOCS / "commands.md"))
    assert {*listed, *beside} == COMMANDS.commands.keys()


def test_the_reference_has_every_name_and_field():
    page = DOCS / "api.md"
    named = {re.sub(r"^await |\(.*", "", span) for span in spans(page)}
    methods = [name for name in dir(OWNERS["app"]) if not name.startswith("_")]

    assert {*(f"ow.{name}" for name in ow.__all__), *(f"app.{name}" for name in methods)} <= named
    for name in ow.__all__:
        if dataclasses.is_dataclass(kind := getattr(ow, name)):
            row = re.search(rf"^\| `ow\.{name}` \|(.*)", read(page), re.M)[1]
            fields = {f.name for f in dataclasses.fields(kind) if not f.name.startswith("_")}
            assert set(re.findall(r"`(\w+)`", row)) == fields


def test_the_reference_gives_the_parameters_and_defaults_of_the_app():
    for span in spans(DOCS / "api.md"):
        if not (found := re.fullmatch(r"(await )?(app\.\w+|ow\.App)(\(.*\))", span)):
            continue
        function, names = eval(found[2], dict(OWNERS)), {}
        exec(f"def shown{found[3]}: ...", names)
        shown, real = (inspect.signature(f).parameters for f in (names["shown"], function))

        assert bool(found[1]) == inspect.iscoroutinefunction(function), span
        assert list(shown) == [name for name in real if name != "function"], span
        for name, parameter in shown.items():
            assert parameter.default in (real[name].default, ...), span


def test_the_reference_has_every_other_public_module_and_its_names():
    rows = re.findall(r"^\| `(onceward\.[\w.]+)` \|(.*?)\|", read(DOCS / "api.md"), re.M)
    listed = {module: set(re.findall(r"`(\w+)`", names)) for module, names in rows}

    # Read and not imported, since the frameworks take many seconds to load.
    public, source = {}, Path(ow.__file__).parents[1]
    for file in (source / "onceward").glob("*/**/*.py"):
        module = ".".join(file.relative_to(source).with_suffix("").parts).removesuffix(".__init__")
        if "._" not in module and (
            names := re.search(r"^__all__ = (\[.*?\])", read(file), re.S | re.M)
        ):
            public[module] = set(ast.literal_eval(names[1]))

    assert listed == {module: names for module, names in public.items() if names}


@pytest.mark.parametrize("page", ["architecture.md", "extending.md"])
def test_the_pages_for_contributors_name_files_that_exist(page):
    source = Path(ow.__file__).parent
    files = [span for span in spans(DOCS / page) if span.endswith(".py")]
    found = (name for name in files if (DOCS.parent / name).exists() or any(source.rglob(name)))
    assert files and set(files) - set(found) == set()


def test_the_state_diagrams_are_those_of_the_code():
    page = read(DOCS / "architecture.md")
    redrawn = runpy.run_path(str(DOCS / "diagrams.py"))["redrawn"]
    assert redrawn(page) == page, "run `make diagrams`"
