"""The app that stands in for a remote agent's, for the length of one session."""

from collections.abc import Callable
from typing import Any

from .._app import step
from .._app.app import App
from .._app.declare.version import Version
from .._app.inbox import Message
from .._bus.intake import Forbidden
from .._core.errors import Invalid
from .._core.messaging.producer import Producer, remote_app
from .._core.messaging.wire import MAX_VALUE
from .._core.records.identity import shorten
from .._core.records.types import Json
from .._core.workflow.schedule import Cron
from .._ledger.lines import Lines
from .._runtime.ports import Unkept
from . import shapes
from .arguments import Arguments, Given
from .host import RemoteHost
from .orders import Orders
from .tools import RemoteTool
from .workflows import RemoteWorkflow

LONGEST_HANDLING = 3600


class _Told(Version):
    """The agent's word on its code, since the functions here are the same for all."""

    def __init__(self, version: str) -> None:
        self._version = version or "unversioned"

    def add(self, function: Callable[..., Any]) -> None:
        pass

    def __call__(self) -> str:
        return self._version


class RemoteApp(App):
    host: RemoteHost

    def __init__(self, opening: shapes.Opening, producer: Producer, orders: Orders) -> None:
        super().__init__(opening.app, lease=opening.lease, max_bytes=MAX_VALUE)
        self.name = remote_app(opening.app, producer.name)
        self.producer = producer  # as the latest request has found it
        self.functions: dict[tuple[str, str], Any] = {}  # by kind and name
        self.model_terms: dict[str, dict[str, Any]] = {}
        self._orders, self._has_notes = orders, opening.notes
        self._version = _Told(opening.version)
        for declaration in opening.declarations:
            self.declare(declaration)

    def run_on(self, url: str, lines: Lines, is_away: Callable[[], bool]) -> None:
        code = self._code()
        self.host = RemoteHost(self.name, url, self._lease, code, self._inboxes, lines, is_away)

    def _host(self) -> RemoteHost:
        return self.host

    def function(self, kind: str, name: str) -> Any:
        if (found := self.functions.get((kind, name))) is None:
            raise Invalid(f"This app has declared no {kind} named {shorten(name, 128)!r}.")
        return found

    def require_rights(self) -> None:
        """For its inboxes."""
        for destination in self._inboxes:
            self._require_reader(destination)

    def _require_reader(self, destination: str) -> None:
        if destination not in self.producer.reads:
            raise Forbidden(f"{self.producer.name} may not read {shorten(destination, 128)}.")

    def declare(self, fields: dict[str, Json]) -> None:
        kinds: dict[str, tuple[Any, Callable[[Any], Any]]] = {
            "tool": (shapes.ToolDeclaration, self._tool),
            "workflow": (shapes.WorkflowDeclaration, self._workflow),
            "step": (shapes.StepDeclaration, self._step),
            "inbox": (shapes.InboxDeclaration, self._inbox),
        }
        if not isinstance(kind := fields.get("kind"), str) or kind not in kinds:
            raise Invalid(f"A declaration's kind must be one of: {', '.join(kinds)}.")
        if len(self.functions) >= shapes.MOST_DECLARED:
            raise Invalid(f"A remote app can have {shapes.MOST_DECLARED:,} declarations at most.")
        shape, declare = kinds[kind]
        declared = shapes.read(shape, fields, kind)
        self.functions[kind, declared.name] = declare(declared)

    def _tool(self, declared: shapes.ToolDeclaration) -> Any:
        self._add_tool(tool := RemoteTool.of(self, self._orders, declared, self._has_notes))
        if declared.model:
            self.model_terms[declared.name] = declared.model.model_dump(exclude_none=True)
        return tool.public()

    def _workflow(self, declared: shapes.WorkflowDeclaration) -> Any:
        workflow = RemoteWorkflow(self, self._orders, declared, self._has_notes)
        cron = None if declared.schedule is None else Cron(declared.schedule, declared.timezone)
        scheduled = cron and workflow.scheduled(cron)
        self._register(self._workflows, "workflow", declared.name, workflow)
        if scheduled:
            self._schedules[declared.name] = scheduled
        return workflow.public()

    def _step(self, declared: shapes.StepDeclaration) -> Any:
        async def run(given: Given) -> Any:
            value, _ = await self._orders.run("step")
            if isinstance(value, Unkept):
                raise Invalid(
                    f"The value of the step {declared.name} cannot be stored: {value.why}."
                )
            return value

        arguments = Arguments("a step", declared.name, declared.secret, self._has_notes)
        if arguments.secret:
            self._steps_with_secrets.add(declared.name)
        return step.declare(self, run, arguments)

    def _inbox(self, declared: shapes.InboxDeclaration) -> Any:
        async def handle(message: Message) -> Any:
            value, _ = await self._orders.run("handle", name=declared.name, message=message)
            return _Unstorable(value.why) if isinstance(value, Unkept) else value

        self._require_reader(declared.name)
        if declared.timeout > LONGEST_HANDLING:
            raise Invalid(f"A handler's timeout can be {LONGEST_HANDLING} seconds at most.")
        limits = declared.model_dump(exclude={"kind", "name"})
        return self.inbox(declared.name, **limits)(handle)


class _Unstorable:
    """What a handler has returned, where that is no JSON. It fails an ask, and no other message."""

    def __init__(self, why: str) -> None:
        self.why = why
