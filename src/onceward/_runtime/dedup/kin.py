"""A server among those that the ledger knows: which are the same one, and which may be."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..._core.dedup import dedup, servers
from ..._core.dedup.servers import Kinship, Servers
from ..._core.effect import sharing
from ..._core.effect.state import Effect
from ..._core.errors import Held
from ..._core.records.identity import Request, canonical
from ..stream import Draft, Stream
from ..worker import Worker


class Identity(NamedTuple):
    """What tells a gateway's server from others."""

    name: str
    place: str  # a digest of all that says which server it really is; empty if the user named it
    program: str  # two servers with the same may be one
    formerly: Sequence[str]  # what else the ledger may have this very server under


class MayBeOne(Held):
    """A call repeats a write that went to a server which may be this one."""

    def __init__(self, effect: Effect, server: str, app: str) -> None:
        self.servers = (servers.server_of(effect), server)
        pair = shlex.join((*self.servers, "--app", app))
        reason = (
            f"This looks like a repeat of {sharing.describe(effect)}, which is {effect.state}. "
            "That went to a server with another command, token, folder or environment, which may "
            "be this one."
        )
        super().__init__(
            f"{reason} Nothing was sent. Do not repeat it in another form until an operator has "
            f"run `onceward servers --same {pair}` or `onceward servers --different {pair}`.",
            reason=reason,
            kind="server",
            effect_id=effect.id,
        )


class Kin:
    """Runs on the runtime's loop."""

    def __init__(self, worker: Worker, server: Identity) -> None:
        self.ref = servers.ref(server.name, server.place)
        self._worker = worker
        self._server = server
        self._stream: Stream[Servers] = worker.store.named(servers.stream_of(worker.app))
        self._known: tuple[Servers, list[str]] | None = None

    async def enter(self, beside: Sequence[str]) -> None:
        def decide(draft: Draft) -> None:
            known, server = draft.state(self._stream), self._server
            others = [other for other in beside if other != self.ref]
            draft.add(self._stream, known.seen(self.ref, server.program, server.formerly, others))

        await self._worker.store.change([self._stream], decide, fenced=False)

    async def refresh(self) -> None:
        await self._worker.store.refresh([self._stream])

    def _kin(self) -> list[str]:
        if self._known is None or self._known[0] is not self._stream.state:
            self._known = (self._stream.state, self._stream.state.kin(self.ref))
        return self._known[1]

    def aliases(self) -> frozenset[str]:
        """What else this very server has been known as."""
        return self._stream.state.group(self.ref) - {self.ref}

    def names(self) -> list[str]:
        return list(dict.fromkeys(map(servers.name_in, (self.ref, *self._kin()))))

    def kinship(self, effect: Effect) -> Kinship:
        return self._stream.state.kinship(self.ref, servers.server_of(effect))

    def require_own(self, effect: Effect) -> None:
        if self.kinship(effect) != "same":
            raise MayBeOne(effect, self.ref, self._worker.app)

    async def locate(self, request: Request) -> Request:
        """A keyed request, under the name and the key that its effect has or is to have.

        Different servers of one name share a stream of keys. Where one has taken a key, the other
        adds its place to it.
        """
        await self.refresh()
        tool = servers.tool_in(request.contract)
        own, store = self._server, self._worker.store
        bare, tokens = dedup.without_tokens(request.args)
        if not (self._kin() or self._stream.state.apart or request.former_keys or tokens):
            return request
        spare = [
            (name, f"{request.key}@{place or name}")
            for name, _, place in (server.partition("@") for server in (self.ref, *self._kin()))
        ]
        keys = [request.key or "", *request.former_keys]
        contracts = {
            name: replace(request.contract, tool=f"{name}/{tool}") for name in self.names()
        }
        name_of = self._worker.effects.name
        streams = {
            (name, key): store.key(name_of(request._replace(contract=contracts[name], key=key)))
            for name, key in (*((name, key) for name in self.names() for key in keys), *spare)
        }
        await store.refresh(streams.values())
        found = {
            where: effect
            for where, stream in streams.items()
            if (effect := stream.state.latest)
            and (effect.erred or not sharing.is_free(stream.state))
        }
        for kinship in ("same", "maybe"):
            for effect in (e for e in found.values() if self.kinship(e) == kinship):
                self.require_own(effect)
                if canonical(dedup.without_tokens(effect.args)[0]) == canonical(bare):
                    request = request._replace(args=effect.args)  # a new token is no conflict
                return request._replace(contract=effect.contract, key=effect.key, former_keys=())
        key = spare[0][1] if (own.name, request.key) in found else request.key
        return request._replace(key=key, former_keys=())
