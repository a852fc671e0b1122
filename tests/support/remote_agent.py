"""A remote producer that has effects of its own."""

from onceward._bus.effects import RemoteEffects
from support.waiting import until

CHARGE = {"tool": "charge", "key": 7, "args": {"cents": 900}}


class Agent:
    def __init__(self, app, name="agent"):
        self._host, self._name = app._host(), name

    def _ask(self, operation, payload):
        host = self._host
        return host.ask(lambda w: operation(RemoteEffects(host.bus, w), self._name, payload))

    def intend(self, **more):
        return self._ask(RemoteEffects.intend, CHARGE | more)

    def report(self, leave, seen, **more):
        attempt = {"effect_id": leave["effect_id"], "attempt": leave["attempt"]}
        return self._ask(RemoteEffects.observe, attempt | {"seen": seen, **more})

    async def comes_to(self, state, **more):
        async def answer():
            found = await self.intend(**more)
            assert found["state"] in (state, "wait")
            return found if found["state"] == state else None

        return await until(answer)
