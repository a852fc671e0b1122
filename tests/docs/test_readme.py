import re
import subprocess
import sys

from support.paths import ROOT


def test_the_example_charges_and_mails_on_its_first_run_only(ledger, tmp_path):
    script = tmp_path / "project" / "shop.py"
    script.parent.mkdir()
    script.write_text(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1])

    first, second = (
        subprocess.check_output([sys.executable, script], cwd=script.parent, text=True)
        for _ in range(2)
    )

    assert first.splitlines() == ["charging 900", "mailing 7", "ch_1"]
    assert second.splitlines() == ["ch_1"]
