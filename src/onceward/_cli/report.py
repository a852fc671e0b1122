"""`list`, `show` and `holds`: where things stand."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from enum import StrEnum
from typing import Annotated, Any

import typer

from .._core.messaging.message import is_on_bus
from .._core.safety.holds import moment
from .._ops.ledger import LedgerSession
from . import documents, ledger, messages, pages, terminal
from .options import AsJson, DatabaseUrl, OnlyApp, WhichApp

commands = typer.Typer()

MOST_LISTED = 1_000_000
LONGEST_ARGS = 200

_SUMMED_UP = ("tool", "key", "tenant", "args", "version")

Limit = Annotated[int, typer.Option(metavar="N", min=1, max=MOST_LISTED, help="At most this many.")]


class State(StrEnum):
    unstarted = "unstarted"
    open = "open"
    waiting = "waiting"
    held = "held"
    committing = "committing"
    committed = "committed"
    aborting = "aborting"
    aborted = "aborted"
    residue = "residue"


@commands.command("list")
def list_(
    state: Annotated[
        State | None, typer.Option("--state", metavar="STATE", help=f"One of {', '.join(State)}.")
    ] = None,
    app: OnlyApp = None,
    limit: Limit = 50,
    database_url: DatabaseUrl = None,
    as_json: AsJson = False,
) -> None:
    """List workflows and calls outside any, newest first.

    A call outside any workflow is listed under its effect id, and a nested workflow with a key
    under its own id. The state comes from the index, and the rest from verified records. The text
    shortens arguments over 200 characters.

    JSON: an array of app, id, state, started, verified, tool, key, tenant, args, version, waits and
    signals. Those after verified are null unless it is. The last three are as in `onceward show`.
    """
    from .._ops.find.finder import Finder

    with ledger.operator(database_url) as host:
        found = Finder(host).newest(app, state and state.value, limit + 1).wait()
        listed = [(stream, id) for _, id, _, _, stream in found[:limit]]
        summaries = Finder(host).summaries(listed).wait()
    rows = [
        {
            "app": app,
            "id": summary.id if summary else id,
            "state": state,
            "started": moment(started),
            "verified": bool(summary),
        }
        | {name: getattr(summary, name, None) for name in _SUMMED_UP}
        | {
            "waits": summary and documents.waits(summary.waits),
            "signals": summary and [asdict(signal) for signal in summary.signals],
        }
        for (app, id, state, started, _), summary in zip(found, summaries, strict=False)
    ]
    if as_json:
        terminal.emit(rows)
    elif rows:
        _table(rows)
    else:
        terminal.say("Nothing to list.")
    if len(found) > limit:
        terminal.note(f"These are the newest {limit:,}. For more, raise --limit.")


def _table(rows: list[dict[str, Any]]) -> None:
    rows = [row | _cells(row) for row in rows]
    sparse = ("tenant", "version", "waits for", "untaken")
    names = ["app", "id", "tool", "key", *(n for n in sparse if any(row[n] for row in rows))]
    terminal.table(
        ("STARTED", "STATE", *map(str.upper, names), "ARGUMENTS"),
        [
            (
                terminal.when(row["started"]),
                terminal.state(row["state"]),
                *(row[name] or "-" for name in names),
                brief(row["args"]) or ("-" if row["verified"] else "(cannot be verified)"),
            )
            for row in rows
        ],
    )


def _cells(row: dict[str, Any]) -> dict[str, str | None]:
    """Version 1 goes without saying."""
    waits, signals = row["waits"] or [], row["signals"] or []
    more = f", and {len(waits) - 1:,} more" if waits[1:] else ""
    return {
        "version": str(row["version"]) if (row["version"] or 1) > 1 else None,
        "waits for": waits[0]["text"] + more if waits else None,
        "untaken": terminal.count(len(signals), "signal") if signals else None,
    }


def fields(values: Iterable[tuple[str, str | None]]) -> None:
    """A line for each that is not empty."""
    for label, value in values:
        if value:
            terminal.say((f"  {label:<11} ", "dim"), value)


def brief(args: Any) -> str:
    """Arguments for one line of a list. It says so if they are cut."""
    text = "" if args is None else json.dumps(args, ensure_ascii=False)
    if len(text) > LONGEST_ARGS:
        return f"{text[:LONGEST_ARGS]}... (--json has all {len(text):,} characters)"
    return text


@commands.command()
def show(
    id: Annotated[str, typer.Argument(metavar="ID", help="A workflow, an effect or a message.")],
    app: WhichApp = None,
    database_url: DatabaseUrl = None,
    as_json: AsJson = False,
) -> None:
    """Show all that is known of a workflow, an effect or a message.

    If a record cannot be trusted, it names it, shows what the records before it say, and exits with
    1. The text shortens values over 2,000 characters, except the arguments of an effect that needs
    approval. The JSON has them whole.

    \b
    JSON: kind, id, app, state, args, result, cause, and:
      version     of its function, when it began; null for a block
      schedule    in words, the one that started it
      waits       kind (sleep, signal, start or turn), name, since, until,
                  effect_id and text
      signals     those that it has not taken: name, key, payload, sent, by, to
      require     the profiles that it requires
      residue     what stands despite an abort, from earlier runs too
      runs        the first run and each retry: run, state, begun, args, cause,
                  part_of, residue, parts, effect_ids, taken (signals) and events
      exposed     what was undone but may have been seen: seconds, reactions
      part_of     the outermost workflow, whose holds a nested one shares
      parts       the last run's speculations, branches and nested workflows,
                  numbered as in 1.2, each with its state
      depends_on  each workflow_id that its commit waits for, and how it came to
      resources   those that it uses or has asked for: held_by and waiting, which
                  are null after a bad record
      effects     those of every run, as below
      unread      the ids of effects none of whose records can be trusted
      staged      effects that wait for the commit; their state is staged, or
                  unknown after a bad record
      flow        if there is any to tell: the diffs of its workspaces, and
                  the earlier results that its unsent effects have carried
      holds       as in `onceward holds`
      faults      records that have a bad seal, or are missing

    \b
    An effect has args, tenant, result, resource, runs, parts, last_look,
    decided_by, reactions, and:
      state       ready, parked (it waits for its turn or its commit), sending,
                  unknown, quarantined, disputed, confirmed, refused, uncertain (a
                  gateway's tool answered with an error), dropped, undone or, for
                  an undo, verifying
      signal      if it sends one: to, name, key and payload
      trusted     false if one of its records is bad; its state is then unknown
      unlisted    how many committed workflows share it beyond its workflow_ids
      attempts    what was seen, any later proof, and whether it completes a
                  half-applied attempt
      events      its other records: at, record, text, by and note
      approval    waiting, reason, by, expires, corrected_by, corrected_from, and
                  which arguments are fixed
      expires     the earliest time at which an unconfirmed reservation lapses
      reports     webhooks about it: message, producer, sent_id, at, seen, result
                  and note
      undo        an effect too; verified says whether what it undoes is gone
      contract    each property: established (tested), assumed (declared) or
                  unknown

    A message has kind, id, state and holds. If it verifies, it also has producer, destination, key,
    payload, ordered, sent_at, last_failure, receipt, decided_by and events.
    """
    if is_on_bus(id):
        raise typer.Exit(0 if messages.show(id, database_url, as_json) else 1)
    with ledger.operator(database_url) as host:
        account = LedgerSession(host).account(id, app).wait()
    document = documents.account(account)
    (terminal.emit if as_json else pages.account)(document)
    if account.faults:
        raise typer.Exit(1)


@commands.command()
def holds(
    app: OnlyApp = None,
    limit: Limit = 100,
    database_url: DatabaseUrl = None,
    as_json: AsJson = False,
) -> None:
    """List what waits for proof or for a person, and residue, oldest first.

    --app leaves out messages, which belong to no app. A remote producer's effects are in the app
    remote:NAME.

    JSON: an array of effect_id, kind, tool, reason, action, workflow_ids, since, key, tenant, args,
    conversation and traceback.
    """
    from .._web.console.inbox_items import InboxSession

    with ledger.operator(database_url) as host:
        held = InboxSession(host).oldest(app, limit + 1).wait()
    found = [asdict(hold) for hold in sorted(held[:limit], key=lambda hold: hold.since)]
    if as_json:
        terminal.emit(found)
    else:
        for hold in found:
            pages.hold(hold)
            known = {"key": hold["key"], "tenant": hold["tenant"], "arguments": brief(hold["args"])}
            fields(known.items())
            if hold["kind"] == "approval":
                pages.note("in full", f"`onceward show {hold['effect_id']}`")
            terminal.say()
        terminal.say(f"{terminal.count(len(found), 'hold')}." if found else "Nothing is held.")
    if len(held) > limit:
        terminal.note(f"These are the oldest {limit:,}. For more, raise --limit.")
