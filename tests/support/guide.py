"""Reads the guide as its reader does: some examples are files to save, and some commands to run."""

import re

from support.paths import ROOT

PAGES = sorted((ROOT / "docs" / "guide").glob("*.md"))


def examples(page):
    return re.findall(r"```(python|console)\n(.*?)```", page.read_text(), re.S)


def save(code, folder):
    """Adds an example to the file that its first line names. One that names none is only read."""
    if named := re.match(r"# (?:Add to )?(\w+\.py)\n", code):
        with (folder / named[1]).open("a") as file:
            file.write(code)
