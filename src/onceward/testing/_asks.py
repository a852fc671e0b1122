"""The asks of a trial that wait for a reply. No inbox runs there."""

from .._bus.bus import Bus
from .._core.messaging import message as rules
from .._core.messaging.message import Message, Said
from .._runtime.stream import Draft


async def unanswered(bus: Bus) -> Message | None:
    streams = [bus.store.named(name) for name in await bus.index.unfinished()]
    await bus.store.read(streams)
    asks = (stream.state for stream in streams if stream.state.letter.asks)
    return min(asks, key=lambda ask: ask.created, default=None)


async def answer(bus: Bus, id: str, said: Said) -> None:
    stream = bus.message(id)
    await bus.store.refresh([stream])

    def decide(draft: Draft) -> None:
        draft.add(stream, rules.done(draft.state(stream), None, said))

    await bus.store.change([stream], decide)
