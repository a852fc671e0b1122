"""Which stream a request's effect is in: under its identity now, or the one that it had before."""

from collections.abc import Callable, Collection

from ..._core.effect import sharing
from ..._core.effect.approval import OWNERLESS
from ..._core.records.identity import Guess, Request, digest, formerly_given, given
from ..store import Store

REMEMBERED = 10_000


class Names:
    def __init__(self, app: str, store: Store) -> None:
        self._app = app
        self._store = store
        self._done_with: dict[str, None] = {}  # calls with no key whose former streams are at rest

    def of(self, request: Request, *scope: str) -> str:
        """The digest that names the request's stream. `scope` counts only if it has no key."""
        if request.key is not None:
            return digest(*self._start(request), "key", request.key)
        return digest(*self._start(request), "args", *scope, given(request.args, request.defaulted))

    def _start(self, request: Request) -> tuple[str, ...]:
        # What follows an @ says which workers can send it, and is no part of its identity.
        start = (self._store.ledger.id, self._app, request.contract.tool.partition("@")[0])
        return (*start, "tenant", request.tenant) if request.tenant else start

    async def of_bare_call(self, request: Request) -> str:
        """For a call outside any workflow. With no key, it joins what earlier code left open."""
        name = self.of(request)
        if request.key is not None or name in self._done_with:
            return name
        start = self._start(request)
        texts = formerly_given(request.args, request.defaulted)
        if not (
            keys := {n: self._store.key(n) for n in (digest(*start, "args", t) for t in texts)}
        ):
            return name
        await self._store.refresh(keys.values())
        for former, key in keys.items():
            effect = key.state.latest
            is_open = effect and (effect.missed or not effect.resolved)
            if effect and is_open and not sharing.differences(effect, request):
                return former
        self._done_with[name] = None
        if len(self._done_with) > REMEMBERED:
            del self._done_with[next(iter(self._done_with))]
        return name

    async def locate(self, request: Request, own: Callable[[], Collection[str]]) -> Request:
        """The request under the key that its effect may have been stored with by earlier code.

        `own` gives the names of the streams in which its workflow has asked for something.
        """
        if request.key is None or not (request.former_keys or request.tenant):
            return request
        spellings = [request._replace(key=key) for key in (*request.former_keys, request.key)]
        ownerless = [other._replace(tenant=None) for other in spellings if request.tenant]
        named = {self.of(other): other for other in (*spellings, *ownerless)}
        asked = own()
        if known := next(
            (
                other
                for name, other in named.items()
                if name in asked and not isinstance(other.key, Guess)
            ),
            None,
        ):
            return known
        keys = {name: self._store.key(name) for name in named}
        await self._store.refresh(keys.values())
        for name, other in named.items():
            if (effect := keys[name].state.latest) and not sharing.is_free(keys[name].state):
                if isinstance(other.key, Guess) and sharing.differences(effect, request):
                    continue
                if other.tenant == request.tenant:
                    return other
                doubt = (
                    f"{sharing.describe(effect)} has this {OWNERLESS} this very "
                    f"effect. Approve this one only if that one is not {request.tenant}'s"
                )
                return request._replace(approval=doubt)
        return request
