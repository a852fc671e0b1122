"""An app's way to its site: one session after another, with its requests and its orders."""

import asyncio
import contextlib
import functools
import itertools
import logging
import time
import uuid
from collections.abc import Callable
from contextvars import Context, copy_context
from dataclasses import dataclass, field

from ..._app import tenants
from ..._app.execute import loop_hooks
from ..._app.execute.idleness import Probe
from ..._app.scope import InWorkflow, scope, workflow_of
from ..._core.backoff import Backoff
from ..._core.errors import Error, Held, Invalid, Misconfigured, Unavailable
from ..._core.records.identity import canonical, digest, shorten
from ..._core.records.types import Json
from ..._tasks import elapsed
from ..._tasks import within as done_within
from .._credential import CredentialFile
from .._link import Link
from . import errors
from .orders import Code, Order, Run, order_of, unusable
from .session import Gone, Outgoing, Session

log = logging.getLogger("onceward")

KEPT_FOR = 60.0  # after the site has taken a report, which it may have died with
MOST_MISSED = 10_000
LAST_WORDS = 2.0
BRIEF = 5  # so many sessions in a row that end within a lease are no accident
PAUSES = Backoff(0.05, 5.0)

_MISSED = (Held, Unavailable, TimeoutError, asyncio.CancelledError)
_ONLY_LOOK = ("status", "holds")
_ONLY_WAIT = ("sleep", "receive", "result")


@dataclass(eq=False)
class _Request:
    fields: dict[str, Json]
    order: Order | None
    code: Code | None  # for the order that belongs to it
    context: Context = field(default_factory=copy_context)
    answer: "asyncio.Future[Json]" = field(default_factory=asyncio.Future)
    message: Outgoing | None = None
    may_be_known: bool = False  # to the site, from an earlier session
    inner: Order | None = None


class Line:
    """`opening` gives the payload of `open`, and `find` the code for an order."""

    def __init__(
        self,
        app: object,
        link: Link,
        credential: CredentialFile,
        lease: float,
        patience: float,
        opening: Callable[[], dict[str, Json]],
        find: Callable[[Json], Code],
    ) -> None:
        loop_hooks.install_for_anyio()
        self.loop = asyncio.get_running_loop()
        self._app, self._link, self._credential = app, link, credential
        self._lease, self._patience, self._opening, self._find = lease, patience, opening, find
        self._ids = itertools.count(1)
        self._requests: dict[int, _Request] = {}
        self._orders: dict[int, Order] = {}
        self._calls: set[Order] = set()  # of tools, which outlive their session
        self._reports: list[tuple[Outgoing, Json]] = []  # to be made again in the next session
        self._missed: dict[str, list[str]] = {}  # the tokens of requests with no outcome
        self._probe = Probe()
        self._is_closing = False
        self._refusal: Error | None = None  # of the latest session
        self._renew()
        self.ended = asyncio.create_task(self._keep(), context=Context())

    def _renew(self) -> None:
        self._declared = self._opening()
        self._session = Session(self._link, self._credential, self._lease, self._handle)

    async def ask(self, op: str, code: Code | None = None, **fields: Json) -> Json:
        """Makes a request, and gives the value of its answer."""
        return (await self.answer_to(op, code, **fields))["value"]

    def reject(self, answer: Json, why: str) -> None:
        """Says that a call's result does not fit, so that a person who gave it is asked again."""
        if id := answer.get("effect_id"):
            told = {"effect_id": id, "value": answer["value"], "why": shorten(why, 500)}
            self._session.tell({"op": "misfit", **told})

    async def answer_to(self, op: str, code: Code | None = None, **fields: Json) -> Json:
        if isinstance(scope.get(), InWorkflow) and op not in _ONLY_LOOK:
            workflow_of(self._app, str(fields.get("name") or f"{op}()"))
        order = order_of(self._app)
        if order and order.run and order.run.fault:
            await asyncio.sleep(0)  # its code may try again at once
            raise Invalid(f"The workflow has a bug, so nothing was sent: {order.run.fault}")
        fields |= {"op": op, "tenant": tenants.ambient.get()}
        if order:
            return await self._ask(
                fields | {"in": order.fields["order"], "after": order.after}, order, code
            )
        likeness = digest(canonical(fields | {"seconds": None}))
        tokens = self._missed.pop(likeness, None) or [uuid.uuid4().hex]
        if tokens[1:]:
            self._missed[likeness] = tokens[1:]
        try:
            return await self._ask(fields | {"token": tokens[0]}, None, code)
        except BaseException as error:
            if isinstance(error, _MISSED) or error is self._refusal:
                self._missed.setdefault(likeness, []).append(tokens[0])
            if len(self._missed) > MOST_MISSED:
                del self._missed[next(iter(self._missed))]
            raise

    async def _ask(self, fields: dict[str, Json], order: Order | None, code: Code | None) -> Json:
        id = fields["id"] = next(self._ids)
        request, task = _Request(fields, order, code), asyncio.current_task()
        request.message = self._session.tell(fields)
        self._requests[id] = request
        waiting = order.run.waiting if order and order.run else []
        waiting.append(task)
        try:
            answer = await (request.answer if order else self._await(request))
        except BaseException as why:
            self._take_back(request)
            if request.inner and not request.inner.is_over:
                self._drop(request.inner, str(why) or "Its caller has left.")
            raise
        finally:
            waiting.remove(task)
            self._requests.pop(id, None)
        if receipt := answer.get("receipt"):
            self._report({"op": "heard", "receipt": receipt})
        if "error" not in answer:
            return answer
        own = request.inner.raised if request.inner else None
        try:
            error = errors.answered(answer["error"], own)
        except Invalid as lost:
            error = unusable(str(lost))
        if order:
            order.failed[id] = task, error
        raise error

    def _take_back(self, request: _Request) -> None:
        """Its answer may have come, and its caller has not had that."""
        id, message = request.fields["id"], request.message
        if id in self._requests and message and not self._session.withdraw(message):
            self._session.tell({"op": "cancel", "id": id})

    async def _await(self, request: _Request) -> Json:
        """For as long as the site is in reach."""
        began = time.monotonic()
        while not await done_within(min(self._patience, 0.25), request.answer):
            session = self._session
            silence = time.monotonic() - max(began, session.answered_at)
            if silence > max(self._patience, 0 if session.trouble else self._lease):
                raise self._unanswered(request, str(session.trouble or "The site is silent."))
        return request.answer.result()

    def _unanswered(self, request: _Request, why: str) -> Error:
        why = why.partition(" The outcome is unknown")[0].partition(" Nothing was sent")[0]
        if not (request.may_be_known or (request.message and request.message.has_left)):
            return Unavailable(f"{why} Nothing was sent. Try again later.")
        reason = f"{why} The outcome is unknown."
        advice = f"{reason} Do not repeat it in another form: the same request again is safe."
        return (
            Held(advice, reason=reason) if request.fields["op"] == "call" else Unavailable(advice)
        )

    async def _keep(self) -> None:
        brief = 0
        try:
            while True:
                began = time.monotonic()
                try:
                    await self._session.run(self._declared)
                except Gone as gone:
                    if self._is_closing and not self._owes():
                        return
                    brief = 0 if time.monotonic() - began > self._lease else brief + 1
                    self._lose(str(gone), _astray(self._link.site) if brief >= BRIEF else None)
                except Error as error:
                    log.error("%s has refused the session. %s", self._link.site, error)
                    if self._is_closing:
                        return
                    self._lose(str(error), error)
                    brief += 1
                await asyncio.sleep(PAUSES.after(brief) if brief else 0)
        except asyncio.CancelledError:  # its loop is ending, and the site need not wait a lease
            self._session.tell({"op": "close"})
            with contextlib.suppress(Exception):
                await asyncio.wait_for(self._session.flush(), LAST_WORDS * self._session.is_open)
            raise
        finally:
            self._is_closing = True
            self._lose("The app has stopped.", None)
            await self._link.close()

    def _lose(self, why: str, refusal: Error | None) -> None:
        """Goes on in a new session, with what can be made again there."""
        for order in list(self._orders.values()):
            self._drop(order, why)
        old, self._refusal = self._session, refusal
        self._renew()
        self._session.answered_at = old.answered_at
        reports, self._reports = self._reports, []
        for message, report in reports:
            if message.taken_at is None or message.taken_at > old.answered_at - KEPT_FOR:
                self._report(report)
        for id, request in list(self._requests.items()):
            fields, has_left = request.fields, bool(request.message and request.message.has_left)
            is_final = self._is_closing or (
                has_left and (fields["op"] == "begin" or fields.get("retry"))
            )
            if request.order:  # which had ended without waiting for it
                self._dismiss(request, why)
            elif refusal and (fields["op"] in _ONLY_LOOK or not (has_left or request.may_be_known)):
                self._fail(id, refusal)
            elif refusal or is_final or request.answer.done():
                self._fail(id, self._unanswered(request, why))
            else:
                request.may_be_known |= has_left
                request.message = self._session.tell(fields)

    def _fail(self, id: int, error: BaseException) -> None:
        answer = self._requests.pop(id).answer
        if isinstance(error, asyncio.CancelledError):
            answer.cancel()
        elif not answer.done():
            answer.set_exception(error)

    def _report(self, report: Json, message: Outgoing | None = None) -> None:
        recent = self._session.answered_at - KEPT_FOR
        while self._reports and (self._reports[0][0].taken_at or recent) < recent:
            del self._reports[0]
        self._reports.append((message or self._session.tell(report), report))

    def _handle(self, message: Json, asked_at: float) -> None:
        op, order = message["op"], self._orders.get(message.get("order"))
        if op == "answer":
            self._take(message)
        elif op == "probe":
            answer = functools.partial(_probed, self._session, message["probe"])
            order.probe(self._probe, answer) if order else answer(False)
        elif op == "abort" and order:
            order.abort()
        elif op == "drop" and order:
            self._drop(order, "The site has dropped it.")
        elif op not in ("abort", "drop"):
            self._begin(Order(self._app, self._session, message, asked_at))

    def _take(self, answer: Json) -> None:
        if not answer["id"] and "error" in answer:
            raise Invalid(answer["error"]["message"])
        if not (request := self._requests.get(answer["id"])) or request.answer.done():
            return
        if request.order:
            request.order.after = answer["id"]
        request.answer.set_result(answer)

    def _begin(self, order: Order) -> None:
        fields, request = order.fields, self._requests.get(order.fields.get("for"))
        outer = order.outer = request.order if request else None
        if fields["op"] in ("run", "block"):
            order.run = (outer and outer.run) or Run(fields.get("workflow_id", ""))
        if request:
            request.inner = order
        elif "for" in fields:
            return  # its request has been cancelled, so the site is about to drop it
        self._orders[fields["order"]] = order
        code = (request and request.code) or self._find(fields)
        order.start(code, request.context.copy() if request else Context(), self._end)
        if fields["op"] == "tool":
            self._calls.add(order)
            order.task.add_done_callback(lambda _: self._calls.discard(order))

    def _end(self, order: Order, told: dict[str, Json]) -> None:
        late = {"op": "late", "attempt": order.fields.get("attempt")}
        for request in self._made_by(order):  # the site carries the others through
            if "error" in told or request.fields["op"] in _ONLY_WAIT or request.answer.cancelled():
                self._take_back(request)
                self._dismiss(request, "The code that asked for it has ended.")
        try:
            self._tell_end(order, told, late)
        except Invalid as error:
            self._tell_end(order, errors.instead(told, error), late)

    def _tell_end(self, order: Order, told: dict[str, Json], late: dict[str, Json]) -> None:
        message, number = None, order.fields["order"]
        if not order.is_over:
            message = self._session.tell({"op": "done", "order": number, **told})
            order.is_over = True
            del self._orders[number]
        if late["attempt"]:
            self._report(late | told, message)

    def _drop(self, order: Order, why: str) -> None:
        order.is_over = True
        del self._orders[order.fields["order"]]
        for request in self._made_by(order):
            self._dismiss(request, why)
        if order.fields["op"] != "tool":
            order.task.cancel()

    def _made_by(self, order: Order) -> list[_Request]:
        return [request for request in self._requests.values() if request.order is order]

    def _dismiss(self, request: _Request, why: str) -> None:
        is_moot = request.order and request.order.is_repeatable
        error = asyncio.CancelledError() if is_moot else self._unanswered(request, why)
        self._fail(request.fields["id"], error)

    async def opened(self) -> None:
        """Returns once the site has a worker for it."""
        give_up = time.monotonic() + self._patience
        while not self._session.is_open:
            if self._refusal:
                raise self._refusal
            if time.monotonic() > give_up:
                why = str(self._session.trouble or "The site is silent.")
                raise self._unanswered(_Request({}, None, None), why)
            await asyncio.sleep(0.005)

    def declare(self, declaration: Json) -> None:
        """One that is refused ends the session, so that its error reaches the callers."""
        self._session.tell({"op": "declare", "id": 0, "declaration": declaration})

    async def close(self) -> None:
        """Waits for the calls under way, and for the site to have their outcomes."""
        began, told = time.monotonic(), self._session
        self._is_closing = True
        told.tell({"op": "close"})
        while not self.ended.done() and (self._owes() or self._session.is_open):
            if time.monotonic() > max(began, self._session.answered_at) + self._patience:
                break
            if told is not self._session and not self._owes():  # it was opened only to report
                (told := self._session).tell({"op": "close"})
            await asyncio.sleep(0.005)
        self.ended.cancel()
        await asyncio.wait([self.ended])

    def _owes(self) -> bool:
        """A call that has outrun its timeout may never end."""
        ends = (call.asked_at + call.fields["timeout"] + LAST_WORDS for call in self._calls)
        is_calling = max(ends, default=0) > elapsed()
        return is_calling or any(message.taken_at is None for message, _ in self._reports)


def _probed(session: Session, probe: int, idle: bool) -> None:
    session.tell({"op": "probed", "probe": probe, "idle": idle})


def _astray(site: str) -> Error:
    return Misconfigured(
        f"{site} forgets each session at once. If it has several servers, have its load balancer "
        "keep each on one, by the header Onceward-Session."
    )
