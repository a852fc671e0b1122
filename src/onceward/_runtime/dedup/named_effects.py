"""The effects that a server's series or a conversation names, as this process has read them."""

from collections.abc import Iterable, Mapping

from ..._core.effect.key import Key
from ..._core.effect.state import Effect
from ..._core.errors import Error
from ..store import Store
from ..stream import Stream


class Overtaken(Error):
    """The series or the conversation has moved on."""


def known(
    store: Store, keys: dict[str, Stream[Key]], ids: Iterable[str]
) -> dict[str, Effect] | None:
    """None if one is yet to be read. `keys` keeps each stream in memory, by effect id."""
    found = {}
    for id in ids:
        if (effect := keys.setdefault(id, store.key(id)).state.find(id)) is None:
            return None
        found[id] = effect
    return found


async def require_all(store: Store, keys: Mapping[str, Stream[Key]]) -> None:
    """Distrusts a stream that has just been read, and lacks the effect that is named in it."""
    for id, key in keys.items():
        if key.state.find(id) is None:
            raise await store.distrust(key, f"{key.name} lacks the effect {id}")
