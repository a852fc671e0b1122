"""Plants bugs in the runtime, to show that the simulator notices them.

A fault point is a function of a module or a class, or the `fget` of a property. A bug puts a
stand-in at one or more of them. That is given the sound function first, and then the arguments.
"""

import contextlib
from functools import partial
from types import FunctionType
from typing import NamedTuple


class Bug(NamedTuple):
    shows_as: str  # a part of the text of the problem that the judge is to find
    stand_ins: dict  # by fault point
    kind: str = ""  # with `fault`, the schedules of the grid that are searched
    fault: str = ""
    seed: int = 0  # where the search starts in another family


def always(value):
    return lambda *_, **__: value


async def does_nothing(*_, **__):
    """For a point that is awaited."""


def giving(change):
    """Changes what the point gives."""
    return lambda sound, *args, **kwargs: change(sound(*args, **kwargs))


def instead(sound_answer, wrong_answer):
    return giving(lambda answer: wrong_answer if answer == sound_answer else answer)


def within(outer, point, stand_in):
    """A stand-in only for the calls of `point` that are made on behalf of `outer`."""
    calls = []

    def around(sound, *args):
        calls.append(args)
        try:
            return sound(*args)
        finally:
            calls.pop()

    def inside(sound, *args):
        return stand_in(sound, *args) if calls else sound(*args)

    return {outer: around, point: inside}


def altered(effect, **fields):
    twin = effect.copy()
    vars(twin).update(fields)
    return twin


def _detour(*args, _stand_in, **kwargs):
    return _stand_in(*args, **kwargs)


@contextlib.contextmanager
def planted(bug):
    """Changes the functions themselves, so that it holds for all who have imported them."""
    sound = {point: _copy(point) for point in bug.stand_ins}
    try:
        for point, stand_in in bug.stand_ins.items():
            point.__code__ = _detour.__code__
            point.__kwdefaults__ = {"_stand_in": partial(stand_in, sound[point])}
        yield
    finally:
        for point, function in sound.items():
            point.__code__, point.__kwdefaults__ = function.__code__, function.__kwdefaults__


def _copy(function):
    twin = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def assert_caught(bug, play, seeds):
    """Some schedule shows the bug, and is sound without it. Returns what the first one showed."""
    with planted(bug):
        outcomes = map(play, seeds)
        caught = next((o for o in outcomes if any(bug.shows_as in p for p in o.problems)), None)

    assert caught, f"no schedule shows {bug.shows_as}"
    assert f"--replay {caught.seed}" in str(caught)
    assert play(caught.seed).problems == []
    return caught
