"""Decides what becomes of each call of an agent's tool. An adapter only translates."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from ..._app.app import App
from ..._app.declare.tool_types import Duration
from ..._app.execute.calling import Do, Script
from ..._app.execute.django_hooks import require_no_atomic
from ..._app.execute.executors import Origin
from ..._app.results import value_of
from ..._app.scope import Detour, InWorkflow, detour, scope, workflow_of
from ..._app.tool import Declared, Live
from ..._contracts.hints import Hints
from ..._core.dedup import decided, dedup
from ..._core.dedup.agent_repeats import PAUSED, WriteRequest
from ..._core.dedup.conversation_position import Place
from ..._core.dedup.dedup import Nature, Stopped
from ..._core.effect.contract import LONGEST, seconds
from ..._core.errors import Error, Held, Invalid, Misconfigured, Refused, Unavailable
from ..._core.records.defaults import Defaults
from ..._core.records.identity import (
    LONGEST_ID,
    Request,
    canonical,
    digest,
    formerly_given,
    given,
    shorten,
    workflow_stream,
)
from ..._core.records.types import Json
from ..._core.safety import secrets
from ..._core.safety.authorship import LONGEST_NOTE
from ..._core.workflow.opening import Opening
from ..._core.workflow.outcome import Answer
from ..._runtime.ports import Caller
from ..._runtime.session import Command, WorkflowSession
from ..._runtime.session.agents import AgentSession, Conversations, Decision, ModelCall
from . import checks, nesting, stamps, words
from .declared import SEND, Foreign, checked
from .sender import Dialect, Sender
from .tenancy import Context, owner_of

Contracts = Mapping[str, Mapping[str, Any]]


class Use(NamedTuple):
    """One call of a framework's tool."""

    tool: str
    args: dict[str, Any]  # what the model gave, without anything that the framework injects
    parameters: Mapping[str, Any]  # the JSON schema of each
    place: Place
    run: Callable[[dict[str, Json]], Any]  # takes the arguments that a person has corrected
    is_async: bool
    function: Any = None  # the user's own, if it can be seen
    in_thread: bool = False  # cancelling `run` would not stop it
    timeout: float | None = None  # the framework's, which the adapter has turned off
    decision: Decision | None = None
    passed: Collection[str] = ()  # the arguments that the model wrote, and no default filled in
    context: Context = Context()
    hints: Hints = Hints()


class Outcome(NamedTuple):
    """A hold; or else words for the model; or else the tool's result."""

    value: Any = None
    stored: bool = False  # the value is what `pack` made of it
    text: str | None = None
    failed: bool = False
    hold: dict[str, Any] | None = None
    problem: str | None = None  # why the person's decision was not taken


class Guard:
    def __init__(
        self, app: App, contracts: Contracts | None, workflow: bool | Duration, dialect: Dialect
    ) -> None:
        if not isinstance(app, App) or not isinstance(contracts or {}, Mapping):
            raise Invalid("Onceward takes an App, and contracts as a dict by the tools' names.")
        self._app = app
        self._dialect = dialect
        self._is_workflow = workflow is not False
        self._deadline = LONGEST if isinstance(workflow, bool) else seconds("workflow", workflow)
        self._terms = {name: checked(name, terms) for name, terms in (contracts or {}).items()}
        self._aliases: dict[str, str] = {}
        self._conversations = Conversations()
        # One that has nothing to declare may be for a tool of the app's own.
        self._tenancies = [
            self._declare(name).tenancy
            for name, terms in self._terms.items()
            if terms.keys() - {"repeatable"} and self.wraps(name, None)
        ]

    def wraps(self, tool: str, function: Any, hints: Hints | None = None) -> bool:
        """Whether a call of it is an effect of ours. That of an `app.tool` is one already."""
        terms = self._terms.get(tool, {})
        if not terms and (tool.startswith(words.OURS) or (hints and hints.is_read)):
            return False
        if declared_in(function) and terms and terms.keys() != {"repeatable"}:
            raise Invalid(f"{tool} is declared with app.tool, so it cannot have another contract.")
        return not (declared_in(function) or terms.get("read_only") or terms.get("delegates"))

    def alias(self, tool: str, short: str) -> None:
        """Gives a tool that has no contract the one under its name without a namespace."""
        if tool in self._terms or short not in self._terms:
            return
        if (other := self._aliases.setdefault(short, tool)) != tool:
            raise Invalid(f"The contract of {short!r} fits {other} and {tool}. Name one in full.")
        self._terms[tool] = self._terms[short]
        if self.wraps(tool, None):
            self._declare(tool)

    def unmatched(self, tools: Collection[str]) -> list[str]:
        return [n for n in self._terms if n not in tools and n not in self._aliases]

    def require_matched(self, tools: Collection[str]) -> None:
        """`tools` are all that an agent has."""
        bare = [n for n in tools if not (n in self._terms or n.startswith(words.OURS))]
        checks.require_matched(self.unmatched(tools), bare)

    def require_no_contract(self, tools: Collection[str], kind: str) -> None:
        """For tools whose calls never come here."""
        for name in tools:
            terms = self._terms.get(name, {})
            if terms and not (terms.get("read_only") or terms.get("delegates")):
                raise Invalid(
                    f"{name} is {kind}, which Onceward cannot guard, so it cannot have a "
                    "contract. Make it a function tool, or remove the contract."
                )

    def _declare(self, name: str) -> Foreign:
        """Agents of one app can share a tool, if they agree on its contract."""
        terms = {k: v for k, v in self._terms.get(name, {}).items() if k != "repeatable"}
        with self._app._lock:
            known = self._app._tools.get(terms.get("name", name))
            if isinstance(known, Foreign) and known.terms == terms:
                return known
            if known:
                raise Invalid(
                    f"This app has a tool named {name} already, with another contract. Give all "
                    f'agents the same one, or give this one a "name". If it only calls that tool, '
                    'its contract is {"delegates": True}.'
                )
            self._app._add_tool(tool := Foreign(self._app, name, terms, self._dialect.pack))
        return tool

    def call(self, use: Use) -> Script[Outcome]:
        """Raises only what is the framework's, or its user's, to handle."""
        tool, use = self._foreign(use), use._replace(place=self._placed(use.place, use.context))
        calls: list[ModelCall] = []
        if tool or declared_in(use.function):
            require_no_atomic(use.tool)  # here, since the model could do nothing about it
        try:
            if tool:
                return (yield from self._write(tool, use, calls))
            return (yield from self._pass(use, calls))
        except Held as held:
            if not calls:
                raise
            args = secrets.args_of(calls[-1].request)
            return Outcome(hold=words.of_hold(held, calls[-1].effect_id, args))
        except (Unavailable, Misconfigured):
            raise
        except Error as error:
            if not (tool or calls or declared_in(use.function)):
                raise
            problem = str(error) if use.decision and isinstance(error, Invalid) else None
            return Outcome(text=words.of_error(use.tool, error), failed=True, problem=problem)

    def _placed(self, place: Place, context: Context) -> Place:
        place = place._replace(owner=owner_of(self._tenancies, context))
        return stamps.placed(self._workflow(), nesting.placed(self._app, place))

    def _workflow(self) -> WorkflowSession | None:
        """The one that the agent itself runs in."""
        inside = scope.get()
        is_ours = isinstance(inside, InWorkflow) and inside.app is self._app
        return inside.session if isinstance(inside, InWorkflow) and is_ours else None

    def _foreign(self, use: Use) -> Foreign | None:
        if not self.wraps(use.tool, use.function, use.hints):
            return None
        tool = self._declare(use.tool)
        tool.require_fit(dict.fromkeys((*use.parameters, *use.args)))
        tool.tenancy.require_fit((*use.parameters, *use.args), use.context)
        return tool

    def _request(self, tool: Foreign, use: Use) -> ModelCall:
        contract = tool.contract
        if use.timeout and "timeout" not in tool.terms:
            contract = dataclasses.replace(contract, timeout=float(use.timeout))
        bound = tool.arguments.of_model(use.args, use.passed, use.parameters)
        with tool.tenancy.of(use.args, use.context):
            request = tool._terms.request(contract, bound)
        request = request._replace(fixed=(*request.fixed, *tool.tenancy.takes))
        return ModelCall(self._placed_request(request, use), None)

    def _placed_request(self, request: Request, use: Use) -> Request:
        notify = decided.destination(self._app.name) in self._app._inboxes
        conversation = shorten(use.place.conversation, LONGEST_ID)
        return request._replace(conversation=conversation, notify=notify)

    def _write(self, tool: Foreign, use: Use, calls: list[ModelCall]) -> Script[Outcome]:
        while True:
            calls.append(call := self._request(tool, use))
            how = use.is_async, use.in_thread, self._dialect, tool.terms
            sender, call.is_lent = Sender(use.run, call.request.args, *how), True
            try:
                with nesting.inside(self._app, use.place, True):
                    call.live = Live({SEND: sender}, Origin.here())
                answer, text = yield from self._ask(use, call, self._wish(use, call), sender)
            except Refused as refused:
                if refused.reason != PAUSED:
                    raise
                if sender.passed:
                    raise sender.passed from None
                continue  # it has paused another resume of this state
            if text is None and answer.value:
                return Outcome(answer.value[0])
            return Outcome(answer.result, stored=True, text=text)

    def _pass(self, use: Use, calls: list[ModelCall]) -> Script[Outcome]:
        texts: list[str | None] = []
        along: set[str] = set()

        def divert(tool: Declared, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Script[Any]:
            inside = workflow_of(self._app, tool.contract.tool)
            own = tool._request(args, kwargs, inside, self._is_workflow)
            calls.append(call := ModelCall(self._placed_request(own.request, use), own.live))
            along.add((wish := self._wish(use, call)._replace(along=along)).fingerprint)
            answer, text = yield from self._ask(use, call, wish)
            texts.append(text)
            return value_of(answer, tool.result, tool.contract.tool, call.effect_id)

        writes = self._terms.get(use.tool, {}).get("delegates") or declared_in(use.function)
        token = detour.set(Detour(self._app, scope.get(), divert, only_reads=not writes))
        try:
            with nesting.inside(self._app, use.place, False):
                value = yield Do(lambda: use.run({}))
        finally:
            detour.reset(token)
        return Outcome(value, text=texts[0] if texts and declared_in(use.function) else None)

    def _wish(self, use: Use, call: ModelCall) -> WriteRequest:
        request, hints = call.request, use.hints
        tool, keyed = request.contract.tool, request.key is not None
        harmless = request.contract.idempotent or hints.is_read or hints.is_harmless(tool)
        harmless = self._terms.get(use.tool, {}).get("repeatable", harmless)
        bare, tokens = dedup.without_tokens(request.args)
        return WriteRequest(
            use.place,
            tool,
            digest(tool, given(request.args if keyed else bare, request.defaulted)),
            request if keyed else None,
            Nature(harmless, hints.closed_world),
            _former_fingerprints(request, bare),
            request.tenant or "",
            digest(canonical(tokens)) if tokens else "",
            keyless=digest(tool, given(bare, request.defaulted)) if keyed else "",
        )

    def _ask(
        self, use: Use, call: ModelCall, wish: WriteRequest, sender: Sender | None = None
    ) -> Script[tuple[Answer, str | None]]:
        """The answer, and words for it unless it is simply this call's result."""
        inside = workflow_of(self._app, wish.tool)
        call.frame = inside.frame if inside else None

        def hear(id: str, deliberate: bool = False) -> Command[Any]:
            """The app may have stopped since, and then must not say that nothing was sent."""
            caller = Caller()
            caller.effect_id = call.effect_id
            return self._session(use.place).hear(caller, wish, id, deliberate)

        # That the model hears is recorded apart, since a caller who has left must not get here.
        try:
            answer = yield self._session(use.place).call(call, wish, use.decision)
        except (Held, Unavailable):
            raise
        except Error as error:
            heard = error.effect_id if isinstance(error, Stopped) else call.effect_id
            if heard and not isinstance(error, Invalid):
                yield hear(heard, bool(sender and sender.deliberate))
            raise
        effect, earlier = yield hear(call.effect_id or "")
        has_sent = bool(sender and sender.has_run)
        repeat = (earlier or call.is_repeat or use.place.echo) and not has_sent
        if repeat or effect.vouched or (answer.unstorable and not answer.value):
            return answer, words.of_success(use.tool, effect, repeat)
        return answer, None

    def would_wait(self, use: Use) -> Script[bool]:
        """For a framework that can pause only before a call. If in doubt, the call will tell."""
        tool, declared = self._foreign(use), declared_in(use.function)
        use = use._replace(place=self._placed(use.place, use.context))
        inside = workflow_of(self._app, use.tool)
        try:
            if tool:
                call = self._request(tool, use)
            elif declared and declared._app is self._app and not declared.signature.omitted:
                values = declared.signature.values(use.args, None)
                own = declared._request((), values, inside, self._is_workflow)
                call = ModelCall(self._placed_request(own.request, use), None)
            else:
                return False
        except (Error, TypeError):
            return False
        wish, call.frame = self._wish(use, call), inside.frame if inside else None
        try:
            return bool((yield self._session(use.place).would_wait(call, wish)))
        except (Unavailable, Misconfigured):
            raise
        except Error:
            return False

    def allow_repeat(self, place: Place, context: Context, effect_id: Any) -> Script[str]:
        """Answers the tool with which a model says that it repeats a call on purpose.

        That tool sends nothing itself, since it would go around the framework's own approvals.
        """
        place, id = self._placed(place, context), str(effect_id).strip()
        tool = yield self._session(place).allow_repeat(place, id)
        return words.of_repeat(tool)

    def reject(
        self, place: Place, context: Context, by: str, reason: str, question: str | None = None
    ) -> Script[str | None]:
        """Records a person's no. Gives what to tell the model instead, if it came too late."""
        place = self._placed(place, context)
        decision = Decision(by, False, reason=shorten(reason, LONGEST_NOTE), question=question)
        effect = yield self._session(place).reject(place, decision)
        return words.of_rejection(effect) if effect else None

    def reminder(self, place: Place, context: Context) -> Script[str | None]:
        """Words on calls that a model has moved on from, and on reads that are out of date."""
        place = self._placed(place, context)
        effects = yield self._session(place).left_behind(place)
        news = (yield self._session(place).news()) if self._workflow() else []
        told = [*([words.of_unsent(effects)] if effects else []), *map(words.said, news)]
        return "\n".join(told) or None

    def finish(self, place: Place, context: Context) -> Script[None]:
        """Raises `Held` unless the run may end."""
        if nesting.outer_of(self._app, place.conversation):
            return  # it would wait for the very call that runs it, whose own run is yet to end
        place = self._placed(place, context)
        yield self._session(place).end_run(place)
        stamps.note_end(self._workflow(), place)

    def _session(self, place: Place) -> AgentSession:
        id, block = place.conversation, None
        outer = nesting.outer_of(self._app, id)
        if self._is_workflow and not (outer and outer.in_effect):
            workflow_stream(self._app.name, id)
            block = Opening(id, None, deadline=self._deadline)
        return AgentSession(
            self._workflow() or self._app._session(), self._conversations, id, block
        )


def _former_fingerprints(request: Request, bare: dict[str, Json]) -> set[str]:
    """Those of the same call before a deploy added optional arguments, or under version 0.1.0.

    `bare` are its arguments without idempotency tokens.
    """
    defaulted = request.defaulted
    texts = {given(bare, list(Defaults(defaulted).optional))}
    for args in (request.args, bare):
        texts |= {given(args, ()), given(args, defaulted), *formerly_given(args, defaulted)}
    return {digest(request.contract.tool, text) for text in texts}


def declared_in(function: Any) -> Declared | None:
    found = getattr(function, "_declared", None) or getattr(function, "_stages", None)
    return found if isinstance(found, Declared) else None
