"""Follows the guide: writes its files, runs its commands, and compares what they print."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import guide


@pytest.mark.timeout(300)
def test_each_command_prints_what_is_shown_and_each_effect_happens_once(ledger, tmp_path):
    folder = tmp_path / "shop"
    folder.mkdir()
    env = ledger.env | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    held = "EFFECT_ID"

    for language, text in (example for page in guide.PAGES for example in guide.examples(page)):
        if language == "python":
            guide.save(text, folder)
            continue
        for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.M):
            done = subprocess.run(
                command.replace("EFFECT_ID", held),
                shell=True,
                cwd=folder,
                env=env,
                capture_output=True,
                text=True,
            )
            # The page wraps long lines, and `...` stands for any text.
            pattern = ".*".join(map(re.escape, " ".join(shown.split()).split("...")))
            pattern = pattern.replace("EFFECT_ID", r"([0-9a-f]{32}-1)")
            found = re.fullmatch(pattern, " ".join(done.stdout.split()))
            assert found and done.returncode == 0, f"$ {command}\n{done.stdout}{done.stderr}"
            if command == "onceward holds":
                held = found[1]

    world = re.findall(r"(\w+) for order (\w)", (folder / "world.txt").read_text())
    assert [" ".join(effect) for effect in world] == [
        *("charge 1", "charge 2", "charge 3", "mail 3"),
        *("charge 4", "refund 4", "charge 5", "mail 5"),
        *("table 6", "charge 7", "refund 7", "voucher 8", "charge 9", "flowers a"),
    ]
