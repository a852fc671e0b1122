"""Asking `onceward doctor`, and causing what it should find."""

import asyncio
import json

from typer.testing import CliRunner

from onceward._cli import cli


class Report:
    def __init__(self, document):
        self.ok, self.findings = document["ok"], document["findings"]

    def of(self, check):
        return [finding for finding in self.findings if finding["check"] == check]

    def levels(self, check):
        return [finding["level"] for finding in self.of(check)]

    def one(self, check, level):
        """The text and the fix of the check's only finding at that level."""
        found = [finding for finding in self.of(check) if finding["level"] == level]
        assert len(found) == 1, self.of(check)
        return f"{found[0]['text']} {found[0]['fix'] or ''}"


async def doctor(url):
    command = ["doctor", "--json", "--database-url", url]
    done = await asyncio.to_thread(CliRunner().invoke, cli, command, catch_exceptions=False)
    report = Report(json.loads(done.stdout))
    faulty = any(finding["level"] == "fault" for finding in report.findings)
    assert (done.exit_code, report.ok) == (int(faulty), not faulty)
    assert all(finding["fix"] for finding in report.findings if finding["level"] != "ok")
    return report


def follow_fix(ledger, finding):
    """Runs the statement that a fix ends with."""
    ledger.sql(finding["fix"].rpartition(": ")[2])
