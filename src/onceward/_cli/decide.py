"""`resolve`, `approve`, `deny` and `react`: a person's word, sealed with a name."""

from typing import Annotated

import typer

from .._app.published_types import PublishedTypes
from .._core.effect import sharing
from .._core.effect.contract import seconds
from .._core.errors import Invalid
from .._core.messaging.message import is_message_id, is_on_bus
from .._core.records.identity import effect_id_in, shorten
from .._ops.ledger import Account, LedgerSession
from .._ops.session import OperatorSession
from . import documents, ledger, terminal, typed
from .documents import Document
from .options import AsJson, By, DatabaseUrl, WhichApp, decider

commands = typer.Typer()

EffectId = Annotated[str, typer.Argument(metavar="ID", help="An effect id.")]

_WORDS = {
    "abort": "is given up",
    "happened": "happened",
    "not_happened": "did not happen",
    "look_again": "is to be looked up again",
    "accept_residue": "is accepted as residue",
    "approve": "is approved",
    "deny": "is denied",
}
_LISTED_BY_HOLDS = "`onceward holds` lists the effects that wait for a decision."


@commands.command()
def resolve(
    id: Annotated[
        str, typer.Argument(metavar="ID", help="An effect, a message or, for --abort, a workflow.")
    ],
    happened: Annotated[bool, typer.Option("--happened", help="The effect happened.")] = False,
    result: Annotated[
        str | None, typer.Option(metavar="JSON", help="What it returned; - reads stdin.")
    ] = None,
    not_happened: Annotated[
        bool, typer.Option("--not-happened", help="It did not and never will: send it again.")
    ] = False,
    abort: Annotated[
        bool, typer.Option("--abort", help="Give up a workflow, a call outside any, or a message.")
    ] = False,
    look_again: Annotated[
        bool, typer.Option("--look-again", help="Have a worker ask the provider now.")
    ] = False,
    accept_residue: Annotated[
        bool, typer.Option("--accept-residue", help="It could not be undone, and may stay.")
    ] = False,
    note: Annotated[str, typer.Option(metavar="TEXT", help="Why residue may stay.")] = "",
    by: By = None,
    app: WhichApp = None,
    database_url: DatabaseUrl = None,
    as_json: AsJson = False,
) -> None:
    """Record a person's decision on a hold.

    It sends nothing: the app's workers carry the decision out. A result must fit the tool's return
    type. It is refused if it has NaN, an infinity or a repeated key, is over 1 MiB, or is nested
    deeper than 64 levels.

    JSON: id, app, decision, by and state.
    """
    flags = {"happened": happened, "not_happened": not_happened, "abort": abort}
    flags |= {"look_again": look_again, "accept_residue": accept_residue}
    if sum(flags.values()) != 1:
        raise typer.BadParameter(
            "give exactly one of --happened, --not-happened, --abort, --look-again and "
            "--accept-residue."
        )
    if note and not accept_residue:
        raise typer.BadParameter("--note goes only with --accept-residue.")
    if result is not None and not happened:
        raise typer.BadParameter("--result goes only with --happened.")
    decision = next(name for name, given in flags.items() if given)
    if on_bus := is_on_bus(id):
        if look_again or accept_residue:
            raise typer.BadParameter("a message takes --happened, --not-happened or --abort.")
        if result is not None:
            raise typer.BadParameter("a message has no --result.")
    elif not abort:
        _require_effect(id, f"and only --abort takes a workflow's. {_LISTED_BY_HOLDS}")
    given = [] if result is None else [typed.value("--result", result)]
    name, told = decider(by), []
    with ledger.operator(database_url) as host:
        operator = OperatorSession(host, app)
        if happened and not on_bus:
            key, found = operator.effect(id).wait()
            for value in given:
                PublishedTypes(host).check_result(key, found, "--result", value).wait()
            if key[found].state == "ready":
                told = ["It had not been sent. It counts as done by hand, and will not be sent."]
        if abort:
            on_bus = operator.abort(id, name).wait()
        elif look_again:
            operator.look_again(id, name).wait()
        elif accept_residue:
            operator.accept(id, name, note).wait()
        else:
            operator.resolve(id, happened, given, name).wait()
        if on_bus:
            return _report_message(LedgerSession(host), id, decision, name, as_json)
        after = LedgerSession(host).account(id, app).wait()
    _report(after, decision, name, as_json, lines=told)


@commands.command()
def approve(
    id: EffectId,
    args: Annotated[
        str | None,
        typer.Option(
            metavar="JSON", help='Corrected arguments, such as {"cents": 40}; - reads stdin.'
        ),
    ] = None,
    expires_in: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="It needs a new approval unless it is sent by then."),
    ] = None,
    by: By = None,
    database_url: DatabaseUrl = None,
    as_json: AsJson = False,
) -> None:
    """Let an effect that waits for approval go out.

    --args replaces each argument that it names, whole. It is refused for an argument that the
    effect lacks, one that makes its key or its resource, a value of another type, and a staged
    effect that its workflow's checks have passed.

    JSON: id, app, decision, by, state, the args as approved, and expires.
    """
    _require_effect(id, f"and an approval covers one effect. {_LISTED_BY_HOLDS}")
    changes = {} if args is None else typed.value("--args", args)
    if not isinstance(changes, dict):
        raise Invalid('--args must be a JSON object of names and values, such as {"cents": 40}.')
    if expires_in is not None and not seconds("--expires-in", expires_in):
        raise Invalid("--expires-in must be more than zero. Without it, an approval never expires.")
    name = decider(by)
    with ledger.operator(database_url) as host:
        operator = OperatorSession(host)
        PublishedTypes(host).check_args(*operator.effect(id).wait(), changes).wait()
        operator.approve(id, name, changes, expires_in).wait()
        after = LedgerSession(host).account(id).wait()
    (effect,) = documents.account(after)["effects"]
    expires, told = effect["approval"]["expires"], []
    if corrected := sharing.correction(after.effects[0]):
        told.append(f"{corrected}.")
    if expires:
        told.append(f"Unless it is sent by {terminal.when(expires)}, it needs a new approval.")
    _report(after, "approve", name, as_json, {"args": after.args, "expires": expires}, told)


@commands.command()
def deny(
    id: EffectId,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Its caller is told this.")] = "",
    by: By = None,
    database_url: DatabaseUrl = None,
    as_json: AsJson = False,
) -> None:
    """Refuse an effect that waits for approval.

    Its caller gets Refused, with the name and the reason, which has at most 2,000 characters. If it
    was staged, its workflow aborts, or is held if something irreversible has already gone out.

    JSON: id, app, decision, by and state.
    """
    _require_effect(id, f"and a denial covers one effect. {_LISTED_BY_HOLDS}")
    name = decider(by)
    with ledger.operator(database_url) as host:
        OperatorSession(host).deny(id, name, reason).wait()
        after = LedgerSession(host).account(id).wait()
    _report(after, "deny", name, as_json)


@commands.command()
def react(
    id: EffectId,
    by: Annotated[str, typer.Option(metavar="NAME", help="The outsider who acted.")],
    note: Annotated[str, typer.Option(metavar="TEXT", help="What they did.")] = "",
    database_url: DatabaseUrl = None,
    as_json: AsJson = False,
) -> None:
    """Record that an outsider has acted on an effect.

    If the effect is undone, before or afterwards, `onceward show` reports it as exposed. A note has
    at most 2,000 characters.

    JSON: id, app, decision, by and state.
    """
    _require_effect(id, "and a reaction is to one effect. `onceward show` lists a workflow's.")
    with ledger.operator(database_url) as host:
        OperatorSession(host).react(id, by, note).wait()
        after = LedgerSession(host).account(id).wait()
    (effect,) = after.effects
    if as_json:
        terminal.emit(_outcome(after, "react", by))
        return
    terminal.say(f"Recorded that {by} reacted to {effect.contract.tool} {effect.id}.")
    if after.status.exposed:
        terminal.prose("That effect has been undone, which does not take the reaction back.")


def _require_effect(id: str, advice: str) -> None:
    if not effect_id_in(id):
        raise Invalid(f"{shorten(id)!r} is no effect id, {advice}")


def _report_message(session: LedgerSession, id: str, decision: str, by: str, as_json: bool) -> None:
    state = session.message(id).wait().status.state if is_message_id(id) else "discarded"
    if as_json:
        terminal.emit({"id": id, "app": None, "decision": decision, "by": by, "state": state})
    else:
        terminal.say(f"Recorded for {by}: the message {id} is {state}.")


def _outcome(after: Account, decision: str, by: str) -> Document:
    id, state = after.status.id, after.status.state
    return {"id": id, "app": after.app, "decision": decision, "by": by, "state": state}


def _report(
    after: Account,
    decision: str,
    by: str,
    as_json: bool,
    fields: Document | None = None,
    lines: list[str] | None = None,
) -> None:
    if as_json:
        terminal.emit(_outcome(after, decision, by) | (fields or {}))
        return
    subject = after.effects[0].contract.tool if after.kind == "effect" else "workflow"
    terminal.say(f"Recorded for {by}: {subject} {after.status.id} {_WORDS[decision]}.")
    for line in lines or ():
        terminal.say(line)
    for hold in after.status.holds:
        terminal.prose(f"{hold.reason} {hold.action}", "Still held: ")
    if any(e.contract.needs_run and e.state == "ready" for e in after.effects):
        terminal.prose(
            "It is an agent's call, so no worker sends it. It goes out when its conversation is "
            "resumed at this call or, if that has moved on, makes the same call again. Its next "
            "run asks the model to."
        )
    elif decision != "accept_residue":
        terminal.prose(f"Whatever follows from it is done by the next worker of {after.app}.")
