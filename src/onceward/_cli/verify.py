"""`verify`: checks the whole ledger, and rebuilds its index."""

import contextlib
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from .._core.errors import Invalid
from .._core.records.envelope import VAULT_REFUSES
from .._core.safety.holds import moment
from .._ops.ledger import LedgerSession, Page
from . import checkpoint, ledger, terminal
from .options import AsJson, DatabaseUrl
from .terminal import count, say

commands = typer.Typer()

MOST_NAMED = 20  # of the streams that the index lacks, which may be all of them


@dataclass
class Compared:
    """With a checkpoint."""

    taken_at: datetime
    streams: int
    lost: int = 0


@dataclass
class Totals:
    ok: bool = True
    streams: int = 0
    records: int = 0
    fault_count: int = 0
    unindexed: int = 0
    first_unindexed: list[str] = field(default_factory=list)
    reindexed: int = 0
    refused_by_vault: int = 0  # of the faults
    checkpoint: Compared | None = None

    def add(self, page: Page, reindex: bool) -> None:
        self.ok = self.ok and not page.faults and (reindex or not page.unindexed)
        self.streams += page.streams
        self.records += page.records
        self.fault_count += len(page.faults)
        self.refused_by_vault += sum(fault.startswith(VAULT_REFUSES) for _, fault in page.faults)
        self.unindexed += len(page.unindexed)
        self.first_unindexed += page.unindexed[: MOST_NAMED - len(self.first_unindexed)]
        self.reindexed += page.reindexed

    def __str__(self) -> str:
        return f"Verified {count(self.records, 'record')} in {count(self.streams, 'stream')}"


@commands.command()
def verify(
    reindex: Annotated[
        bool, typer.Option("--reindex", help="Rebuild the index from the verified records.")
    ] = False,
    against: Annotated[
        Path | None,
        typer.Option("--checkpoint", metavar="FILE", help="Also find what is lost since this."),
    ] = None,
    archive: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Check this archive of a prune instead of the ledger."),
    ] = None,
    database_url: DatabaseUrl = None,
    as_json: AsJson = False,
) -> None:
    """Check every seal and chain, and that log and index agree.

    It runs beside workers, and needs only the runtime role. Exits with 1 on a bad or missing
    record, a stream that the index lacks, or a loss since the checkpoint. A stream with a bad
    record is then listed by `onceward holds`. Without --checkpoint, records cut from a stream's end
    are noticed only while the index remembers them.

    JSON: ok, streams, records, fault_count, faults (stream, fault), unindexed, first_unindexed (up
    to 20), reindexed, refused_by_vault and checkpoint (taken_at, streams, lost). With --archive:
    ok, streams, records and taken_at.
    """
    if archive and (reindex or against):
        raise Invalid("--archive checks only that file, so it takes no --reindex or --checkpoint.")
    if archive:
        return _verify_archive(database_url, archive, as_json)
    totals = (_as_json if as_json else _as_text)(database_url, reindex, against)
    if not totals.ok:
        raise typer.Exit(1)


def _verify_archive(url: str | None, path: Path, as_json: bool) -> None:
    from .._ops.prune import archive
    from .._ops.prune.session import PruneSession

    with ledger.operator(url) as host, terminal.progress() as progress:
        reader = archive.Reader(path, PruneSession(host))
        for _ in reader.chains():
            if not reader.streams % 1000:
                progress(f"Verified {count(reader.streams, 'stream')}")
    streams, records, taken = (
        reader.streams,
        reader.sum.records,
        moment(reader.seal.issued_at / 1e6),
    )
    if as_json:
        terminal.emit({"ok": True, "streams": streams, "records": records, "taken_at": taken})
    else:
        say(
            f"Verified {count(records, 'record')} in {count(streams, 'stream')}: the archive of "
            f"{terminal.when(taken)} is whole."
        )


def _walk(
    url: str | None, reindex: bool, against: Path | None, on_fault: Callable[[str, str], None]
) -> Totals:
    totals = Totals()
    with contextlib.ExitStack() as stack:
        host = stack.enter_context(ledger.operator(url))
        progress = stack.enter_context(terminal.progress())
        earlier = stack.enter_context(checkpoint.verified(host, against)) if against else None
        for page in LedgerSession(host).pages(reindex):
            totals.add(page, reindex)
            progress(str(totals))
            for stream, fault in page.faults:
                on_fault(stream, fault)
        if earlier:
            totals.checkpoint = Compared(moment(earlier.envelope.issued_at / 1e6), earlier.streams)
            for stream, fault in checkpoint.losses(host, earlier):
                totals.ok = False
                totals.checkpoint.lost += 1
                on_fault(stream, fault)
    return totals


def _print_fault(_: str, fault: str) -> None:
    say(("unverified: ", "yellow") if fault.startswith(VAULT_REFUSES) else ("bad: ", "red"), fault)


def _print_comparison(compared: Compared) -> None:
    has = f"The checkpoint of {terminal.when(compared.taken_at)} has"
    lost = f"{compared.lost:,} of them lost records" if compared.lost else "nothing of them is lost"
    say(f"{has} {count(compared.streams, 'stream')}: {lost}.")
    if compared.lost:
        terminal.prose(
            "Workers may repeat what the lost records told of. Stop them, and restore those "
            "records from a backup that is no older than the checkpoint. If there is none, run "
            "`onceward quarantine begin` before they start again."
        )


def _as_text(url: str | None, reindex: bool, against: Path | None) -> Totals:
    totals = _walk(url, reindex, against, _print_fault)
    for name in totals.first_unindexed:
        say(("not in the index: ", "yellow"), name)
    if unnamed := totals.unindexed - len(totals.first_unindexed):
        say(("not in the index: ", "yellow"), f"{unnamed:,} more")
    say(f"{totals}: {count(totals.fault_count, 'fault')} in the log.")
    if totals.fault_count > totals.refused_by_vault:
        terminal.prose("Work that rests on these is held. Restore them from a backup.")
    if totals.refused_by_vault:
        terminal.prose(
            "What the vault no longer verifies may well be intact. Work that rests on it is held "
            "until the key's min_decryption_version is lowered."
        )
    if totals.checkpoint:
        _print_comparison(totals.checkpoint)
    if reindex:
        say(f"Rebuilt the index for {count(totals.reindexed, 'stream')}.")
    elif totals.unindexed:
        terminal.prose(
            f"The index lacks {count(totals.unindexed, 'stream')}, which no worker will take "
            "over. Run `onceward verify --reindex`."
        )
    return totals


def _as_json(url: str | None, reindex: bool, against: Path | None) -> Totals:
    """Faults wait on disk: there may be any number, and half a document is of no use."""
    with tempfile.TemporaryFile("w+") as faults:

        def keep(stream: str, fault: str) -> None:
            comma = ",\n" if faults.tell() else "\n"
            faults.write(comma + terminal.to_json({"stream": stream, "fault": fault}))

        totals = _walk(url, reindex, against, keep)
        sys.stdout.write(terminal.to_json(asdict(totals)).removesuffix("}") + ', "faults": [')
        faults.seek(0)
        shutil.copyfileobj(faults, sys.stdout)
        print("]}", flush=True)
    return totals
