"""The faults that a trial can meet, and how a trial is named after one."""

from typing import Literal, TypeAlias, get_args

from .._core.errors import Invalid

Fault: TypeAlias = Literal["request_lost", "reply_lost", "crash_before", "crash_after"]
FAULTS: tuple[Fault, ...] = get_args(Fault)
CLEAN = "clean"


def name_of(fault: Fault | None, step: str | None) -> str:
    return f"{fault}:{step}" if fault else CLEAN


def named(name: str) -> tuple[Fault | None, str | None]:
    kind, _, step = name.partition(":")
    fault = next((fault for fault in FAULTS if fault == kind and step), None)
    if fault is None and name != CLEAN:
        raise Invalid(
            f"No trial is named {name!r}. Give {CLEAN!r}, or FAULT:STEP as in 'reply_lost:charge'. "
            f"The faults are {', '.join(FAULTS)}."
        )
    return fault, step or None
