"""Decides what becomes of each call of a tool: a read passes, and a write goes to the runtime."""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Self

from mcp_types import INVALID_PARAMS

from ..._app.host import Host
from ..._app.values.codec import Codec
from ..._contracts.calls import is_reply
from ..._contracts.format import KEY
from ..._core.dedup import dedup
from ..._core.dedup.dedup import AGAIN, TOKEN, Stopped
from ..._core.dedup.open_blocks import WORKFLOW
from ..._core.dedup.series import Arrival, Identity, SeriesEntry
from ..._core.dedup.servers import tool_in
from ..._core.effect.no_result import of_error
from ..._core.effect.state import Effect
from ..._core.errors import Error, Held, Invalid, NotSent
from ..._core.records.identity import LONGEST_ID, checked_name, shorten
from ..._core.records.types import Json
from ..._core.safety import secrets
from ..._runtime.ports import Call, Caller, Code, ToolCode
from ..._runtime.session.gateway import GatewaySession, MayBeOne, Target, Terms, Write
from ..._runtime.session.gateway import Identity as ServerIdentity
from .ports import Fronted, Incoming, Rules, Workspaces
from .writes import code, in_workspace, own, words
from .writes.catalog import Catalog, Tool
from .writes.code import Live
from .writes.order import Turns
from .writes.person import Person

IN_WORKFLOW = "onceward/workflow"  # in a call's _meta, in place of the argument
OUTSIDE = "none"
LOOK_FOR_ALIASES = 2.0  # seconds
LAST_NOTES = 2.0  # for which a stop waits for a database that may be away
MOST_QUESTIONS = 2  # to a person, in one call

_ARGUMENTS = Codec("The arguments", Any, code.MAX_BYTES, replayed=False)


class Gate:
    """Entering it starts the runtime, and leaving it waits for the writes that are under way."""

    _host: Host
    _session: GatewaySession

    def __init__(self, servers: Sequence[Fronted], rules: Rules, database_url: str | None) -> None:
        checked_name("an app", rules.app)
        self._rules = rules
        self._url = database_url
        self._catalogs = {fronted.name: Catalog(fronted, rules) for fronted in servers}
        self._turns = {name: Turns(functools.partial(self._note, name)) for name in self._catalogs}
        self._known: dict[str, Mapping[str, Tool]] = {}
        self._code: dict[str, ToolCode] = {}
        self._aliases: Mapping[str, frozenset[str]] = {}
        self._own = own.definitions(rules.workflows)
        self._starting: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        rules = self._rules
        self._host = Host(rules.app, self._url, True, rules.lease, Code(self._code, {}))
        fronted = (catalog.fronted for catalog in self._catalogs.values())
        servers = [ServerIdentity(f.name, f.place, f.program, f.formerly) for f in fronted]
        terms = Terms(rules.workflows, rules.deadline, rules.require)
        self._session = GatewaySession(self._host, servers, terms)
        self._starting = [asyncio.create_task(self._start(name)) for name in self._catalogs]
        try:
            await self._session.open()
        except BaseException:
            await self.__aexit__()
            raise
        self._starting.append(asyncio.create_task(self._follow_aliases()))
        for copies in filter(None, (one.fronted.workspaces for one in self._catalogs.values())):
            self._starting.append(asyncio.create_task(self._end_idle_servers(copies)))
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._starting:
            task.cancel()
        if self._session.is_open:
            with contextlib.suppress(Error, TimeoutError):
                await asyncio.wait_for(self._session.close(), LAST_NOTES)
        await asyncio.wrap_future(self._host.stop())

    async def _follow_aliases(self) -> None:
        """Takes on what was left undone under a server's other names, once a person has said."""
        while True:
            with contextlib.suppress(Error):
                await self._learn_aliases()
            await asyncio.sleep(LOOK_FOR_ALIASES)

    async def _end_idle_servers(self, copies: Workspaces) -> None:
        while True:
            await asyncio.sleep(LOOK_FOR_ALIASES)
            await asyncio.shield(copies.stop(only_ended=True))

    async def _learn_aliases(self) -> None:
        if (aliases := await self._session.aliases()) != self._aliases:
            self._aliases = aliases
            self._known.clear()
            for server in self._catalogs:
                self._tools(server)

    async def _start(self, server: str) -> None:
        """What an earlier gateway left undone goes on before any client has called."""
        with contextlib.suppress(NotSent):
            await self._catalogs[server].fronted.server.ready()
            self._tools(server)

    async def _note(self, server: str, effect_id: str, entry: SeriesEntry) -> None:
        await self._session.note(server, effect_id, entry)

    def _tools(self, server: str) -> Mapping[str, Tool]:
        catalog = self._catalogs[server]
        if (tools := catalog.tools) is not self._known.get(server):
            self._known[server] = tools
            others = (alias.partition("@") for alias in self._aliases.get(server, ()))
            known_as = (catalog.fronted._replace(name=n, place=place) for n, _, place in others)
            for one in (catalog, *(Catalog(fronted, self._rules) for fronted in known_as)):
                self._host.post(self._code.update, code.codes(one, self._turns[server]))
        return tools

    def listed(self, server: str) -> list[Json]:
        """A server's tools as clients are to see them, under the server's own names."""
        self._tools(server)
        return self._catalogs[server].shown()

    def own_tools(self) -> list[Json]:
        """Their names start with `onceward_`."""
        return list(self._own.values())

    async def call(self, server: str | None, incoming: Incoming) -> Json:
        """The reply to a call of a server's tool, or with None of one of `own_tools`."""
        try:
            if server is None:
                return await self._call_own(incoming)
            return await self._with_news(incoming, await self._call(server, incoming))
        except Error as error:
            return words.of_error(incoming.tool, error)

    async def _with_news(self, incoming: Incoming, reply: Json) -> Json:
        """A model hears that a read is out of date before it has built more on it."""
        workflow = self._workflow_of(incoming)
        if workflow and workflow != OUTSIDE and is_reply(reply):
            with contextlib.suppress(Error):  # which must not take the place of an outcome
                for sentence in await self._session.news(workflow):
                    reply = words.noted(reply, {}, sentence)
        return reply

    async def _call(self, server: str, incoming: Incoming, again: str | None = None) -> Json:
        tries: list[Write] = []

        def note_cancel() -> None:
            tool, client = self._tools(server).get(incoming.tool), shorten(incoming.client)
            if not (tool and tool.terms.read_only):
                write = tries[-1] if tries else None
                self._session.note_cancel(server, client, write).tell()

        incoming.on_cancel(note_cancel)
        try:
            return await self._carry_out(server, incoming, again, tries)
        except asyncio.CancelledError:
            note_cancel()
            raise

    async def _carry_out(
        self, server: str, incoming: Incoming, again: str | None, tries: list[Write]
    ) -> Json:
        away = None
        try:
            await self._catalogs[server].fronted.server.ready()
        except NotSent as error:
            away = error  # a repeat can be answered all the same
        tool = self._tools(server).get(incoming.tool)
        if away and (tool is None or tool.terms.read_only):
            raise away
        if tool is None or tool.terms.hidden:
            return _no_such_tool(incoming.tool)
        if tool.choice.misfit:
            return words.of_misfit(tool)
        args = {name: value for name, value in incoming.arguments.items() if name != WORKFLOW}
        meta = {name: v for name, v in incoming.meta.items() if not name.startswith("onceward/")}
        named = self._workflow_of(incoming)
        workflow = None if named == OUTSIDE else named
        own_window = tool.terms.replay_window
        window = self._rules.replay_window if own_window is None else own_window
        if (copies := self._catalogs[server].fronted.workspaces) and named != OUTSIDE:
            if workflow is None and tool.terms.read_only:  # or it would miss the workflow's writes
                await self._session.require_outside(shorten(incoming.client), tool.name)
            elif workflow and copies.is_for(args):
                if tool.keys(args, _key_in(incoming.meta)):
                    raise Invalid("A write to a workspace can have no key. Nothing was sent.")
                call = incoming._replace(arguments=_ARGUMENTS.store(args), meta=meta)
                return await in_workspace.call(self._session, copies, workflow, tool, call, window)
        live = Live(incoming.send, meta, undoable=workflow is not None)
        if tool.terms.read_only:
            return await self._read(tool, args, live, workflow)
        if tool.terms.expires_in and workflow is None:
            raise Invalid(f"{tool.name} is a reservation, so it needs a workflow to confirm it.")

        args.pop(tool.terms.id_argument or WORKFLOW, None)
        args = _ARGUMENTS.store(args)
        entry = tool.entry(args, shorten(incoming.client), workflow)
        given = _key_in(incoming.meta)
        keys = (again,) if again else tool.keys(args, given)
        identity: Identity = "again" if again else "key" if keys else "fingerprint"
        key = keys[0] if keys else TOKEN + entry.token if entry.token else None
        request = tool.request(args, key)._replace(former_keys=tuple(keys[1:]))
        arrival = Arrival(entry, identity, tool.nature, window)
        if identity == "key" and given is None:
            arrival = arrival._replace(contract_key=key)
        person = Person(self._session, incoming.ask, incoming.client) if incoming.ask else None
        for questions in itertools.count():
            tries.append(write := Write(request, live, arrival))
            write.unreachable = away
            try:
                return await self._write(server, tool, write, unsaid=named is None)
            except (Held, Stopped) as error:
                may_ask = questions < MOST_QUESTIONS
                if not (person and may_ask and (outcome := await self._ask(person, error))):
                    is_own = write.effect_id or isinstance(error, Stopped | MayBeOne)
                    if isinstance(error, Held) and not is_own:
                        return words.of_obstacle(tool.name, error)
                    raise
                if outcome.state == "dropped" and write.effect_id:
                    return words.of_effect(tool, write, outcome)
                if not isinstance(error, MayBeOne):
                    await self._session.note_waiting(server, entry.client or "", outcome.id)

    async def _write(self, server: str, tool: Tool, write: Write, unsaid: bool) -> Json:
        try:
            to = Target(server, tool.name, tool.staged, unsaid)
            effect, quote, conflicts = await self._session.write(write, to)
            if effect is None:
                return words.of_staging(tool, write.entry.workflow or "", quote, write.is_repeat)
            return (words.of_conflict if conflicts else words.of_effect)(tool, write, effect)
        finally:
            self._session.note_reply(server, write).tell()

    async def _ask(self, person: Person, error: Held | Stopped) -> Effect | None:
        """The effect that stopped a call, if the person has said something of it."""
        id = error.effect_id
        if not id or (isinstance(error, Stopped) and error.action != "hold"):
            return None
        if not await person.settles(error, await self._session.effect(id)):
            return None
        await self._learn_aliases()
        return await self._session.effect(id)

    def _workflow_of(self, incoming: Incoming) -> str | None:
        given = (incoming.meta.get(IN_WORKFLOW), incoming.arguments.get(WORKFLOW))
        named = [name for name in given if name not in (None, "")]
        if named and not (isinstance(named[0], str) and named[0] == named[-1]):
            raise Invalid(f"{WORKFLOW} must be one workflow's id. Nothing was sent.")
        if named and named[0] != OUTSIDE and not self._rules.workflows:
            raise Invalid("This gateway runs without --workflows. Nothing was sent.")
        return named[0] if named else None

    async def _read(self, tool: Tool, args: Json, live: Live, workflow: str | None) -> Json:
        if workflow and tool.joins_workflows:
            call = Call(tool.request(_ARGUMENTS.store(args), None), live)
            await self._session.read(call, workflow)
            return live.reply
        try:
            return await live.send(args, live.meta)
        except NotSent:
            raise
        except Exception as error:
            found = secrets.in_args(args, tool.contract.secret)
            why = found.text(of_error(error).note).removesuffix(".")
            return words.said(f"{tool.name} got no reply: {why}. It can be repeated.", "failed")

    async def _call_own(self, incoming: Incoming) -> Json:
        name, client, caller = incoming.tool, shorten(incoming.client), Caller()
        if name not in self._own:
            return _no_such_tool(name)
        args = own.checked(self._own[name], incoming.arguments)
        if name == own.REPEAT:
            return await self._repeat(incoming, args.pop("effect_id"), args)
        if name == own.STATUS:
            return own.report(await self._session.status(client, args.get("id")))
        if name == own.BEGIN:
            return own.begun(await self._session.begin(caller, client))
        caller.workflow_id, by = args["workflow"], client if name == own.ABORT else None
        return own.ended(
            await self._session.end(caller, args["workflow"], by), aborts=by is not None
        )

    async def _repeat(self, incoming: Incoming, id: str, more: dict[str, str]) -> Json:
        try:
            effect, server, tool = await self._to_repeat(id)
        except asyncio.CancelledError:
            # Any server's series will do, since a repeat is judged by all of them.
            server, client = next(iter(self._catalogs)), shorten(incoming.client)
            self._session.note_cancel(server, client, None).tell()
            raise
        send = functools.partial(self._catalogs[server].fronted.server.call, tool.name)
        args = dedup.with_new_tokens(effect.args, effect.id) | more
        call = incoming._replace(tool=tool.name, arguments=args, send=send)
        # What has turned out not to have happened is asked for like any new write.
        again = None if effect.state == "refused" else AGAIN + effect.id
        try:
            reply = await self._call(server, call, again)
        except Error as error:
            reply = words.of_error(tool.name, error)
        return words.without(secrets.of(effect), reply)  # an id is all that this client gave

    async def _to_repeat(self, id: str) -> tuple[Effect, str, Tool]:
        effect = await self._session.effect(id)
        if effect.state not in ("confirmed", "uncertain", "refused"):
            raise Invalid(
                f"The effect {id} is {effect.state}. Only a success or an error can be repeated."
            )
        if effect.pruned:
            raise Invalid(
                f"The effect {id} was pruned, and its arguments with it, so this call sent "
                "nothing. If you have asked for this repeat before, that one may have happened."
            )
        server = await self._session.server_for(effect)
        tools = {}
        if catalog := self._catalogs.get(server):
            await catalog.fronted.server.ready()
            tools = {tool_in(tool.contract): tool for tool in catalog.tools.values()}
        if not (catalog and (tool := tools.get(tool_in(effect.contract)))):
            raise Invalid(f"The effect {id} is not a write to a server of this gateway.")
        if tool.terms.key:
            then = f" An operator says whether it has with `onceward resolve {id}`."
            once = f"{tool.name} happens only once for each {', '.join(tool.terms.key)}."
            raise Invalid(once + then * (effect.state == "uncertain"))
        return effect, server, tool


def _key_in(meta: dict[str, Json]) -> str | int | None:
    if (key := meta.get(KEY)) is None:
        return None
    text = str(key)
    if type(key) not in (str, int) or shorten(text, LONGEST_ID) != text:
        raise Invalid(f"{KEY} must be text of at most {LONGEST_ID} characters. Nothing was sent.")
    return key if isinstance(key, int) else text


def _no_such_tool(name: str) -> Json:
    return {"error": {"code": INVALID_PARAMS, "message": f"Unknown tool: {shorten(name)}"}}
