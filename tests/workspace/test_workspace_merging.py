"""Snapshots and merges of random folders, held against the files themselves and against git."""

import random
import shutil
import subprocess

import pytest
from support.folders import POEM, contents

from onceward._core.workflow.flow import Change
from onceward._core.workflow.workspace import within_limit
from onceward._workspace import checkout
from onceward._workspace.home import remove
from onceward._workspace.merge import BESIDE, merge, unmended
from onceward._workspace.objects import Entry, Store
from onceward._workspace.scan import Scanner


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store", is_new=True)


def scribble(dice, root, side, times):
    """Each text that it writes is its own."""
    for number in range(times):
        folders = [root, *(p for p in sorted(root.rglob("*")) if p.is_dir() and not p.is_symlink())]
        path, text = dice.choice(folders) / dice.choice("abcd"), f"<{side} {number}>\n"
        act = dice.choice(["text", "text", "append", "binary", "folder", "link", "mode", "remove"])
        if act in ("append", "mode") and path.is_file() and not path.is_symlink():
            path.chmod(0o750) if act == "mode" else path.write_text(path.read_text() + text)
            continue
        remove(path)
        if act == "folder":
            path.mkdir()
        elif act == "link":
            path.symlink_to(text)
        elif act != "remove":
            path.write_text(text + "\0" * (act == "binary"))


def texts(folder, side):
    lines = (
        line
        for _, held in contents(folder).values()
        for line in (held.decode() if isinstance(held, bytes) else str(held)).split("\n")
    )
    return {line.strip("\0") for line in lines if f"<{side}" in line}


@pytest.mark.parametrize("seed", range(5))
def test_a_merge_drops_nothing_and_says_what_is_left_to_mend(store, tmp_path, seed):
    for round in range(30):
        dice, root = random.Random(f"{seed}:{round}"), tmp_path / str(round)
        (base := root / "base").mkdir(parents=True)
        scribble(dice, base, "base", 12)
        trees = [Scanner(base).snapshot_in(store)]
        for side in ("ours", "theirs"):
            scanner = Scanner(shutil.copytree(base, root / side, symlinks=True))
            assert scanner.snapshot_in(store) == trees[0]
            scribble(dice, root / side, side, dice.randint(0, 6))
            trees.append(scanner.snapshot_in(store))

        tree, conflicts = merge(store, *trees)
        checkout.write(store, Entry(0o40755, tree), merged := root / "merged")
        assert all(texts(root / side, side) <= texts(merged, side) for side in ("ours", "theirs"))
        assert sorted(unmended(store, trees[2], tree)) == sorted(conflicts)
        assert conflicts or not list(merged.rglob(f"*{BESIDE}"))
        checkout.turn_into(store, base, trees[0], trees[1], str)
        assert contents(base) == contents(root / "ours")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "shift_jis"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_merged_text_keeps_its_bytes(store, tmp_path, encoding, end):
    def tree(name, *lines):
        text = POEM.rstrip()
        for line in lines:
            text = text.replace(f"line {line}\n", "± §\n")
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_bytes(text.replace("\n", end).encode(encoding))
        return Scanner(tmp_path / name).snapshot_in(store)

    merged = merge(store, tree("base"), tree("ours", 2), tree("theirs", 12))
    assert merged == (tree("both", 2, 12), [])
    assert unmended(store, trees := tree("other", 2, 3), trees) == []


def test_a_change_within_one_tick_of_a_snapshot_is_seen(store, folder):
    scanner = Scanner(folder)
    for number in range(200):
        (folder / "poem.txt").write_text(f"{number:03}")
        assert store.read(store.tree(scanner.snapshot_in(store))["poem.txt"].id) == b"%03d" % number


def test_git_reads_a_pack(store, folder):
    for number in range(100):
        (folder / str(number)).write_bytes(bytes(number * 97))
    Scanner(folder).snapshot_in(store)
    (index,) = store.path.glob("objects/pack/*.idx")
    listed = subprocess.check_output(["git", "verify-pack", "-v", index], text=True)
    assert listed.count(" blob ") > 100


def test_a_large_change_crowds_no_other_out_of_the_diff():
    changes = [Change("a", "added", "+x\n" * 1000), Change("b", "added", "+rm -rf\n")]
    assert within_limit(changes, 100).endswith(
        "\n[2,908 more characters are not shown]\n=== added b\n+rm -rf\n"
    )
