"""The code of the how-to pages."""

import re

from support.paths import ROOT


def examples(name):
    page = (ROOT / "docs" / "howto" / f"{name}.md").read_text()
    return re.findall(r"```python\n(.*?)```", page, re.S)


def save(name, folder, others):
    """Writes each example to the file that its first line names, beside some other files."""
    named = {re.match(r"# (\S+)\n", code)[1]: code for code in examples(name)}
    for path, text in (named | others).items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text(text)
