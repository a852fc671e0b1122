"""The plan that a user writes, and what an HTTP service publishes."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from ..._contracts import expressions
from ..._contracts.format import Expression, Name, Part, ToolContract
from ..._core.records.types import Json

MARKER = "{marker}"
LONGEST_WAIT = 30.0

PLACE = re.compile(r"\{([^{}/]+)\}")
_PATH = re.compile(r"/(?!/)[\w.~!$&'()*+,;=:@/-]*", re.ASCII)


def _path(text: str) -> str:
    if not _PATH.fullmatch(PLACE.sub("x", text)) or {".", ".."} & set(text.split("/")):
        raise ValueError("it must be a path such as /orders/{id}, with no host, query, % or ..")
    return text


def _sees_a_read(text: str) -> str:
    if "reply" not in (names := expressions.names(text)) or names - {"reply", "args"}:
        raise ValueError("it must look at reply, and can see only that and args")
    return text


class Operation(Part):
    method: Literal["GET", "POST", "PUT", "PATCH", "DELETE"]
    path: Annotated[str, Field(max_length=2000), AfterValidator(_path)]
    body: Literal["json", "form"] = "json"


class Description(Part):
    """Of a plain HTTP service."""

    format: Literal[1]
    operations: dict[Name, Operation] = Field(default_factory=dict)
    tools: dict[Name, ToolContract] = Field(default_factory=dict)


class Step(Part):
    """Unlike those in a contract, its arguments are plain values."""

    tool: Name
    arguments: dict[str, Json] = Field(default_factory=dict)


class Observation(Step):
    value: Annotated[Expression, AfterValidator(_sees_a_read)]
    may_fail: bool = False


class Probe(Part):
    arguments: dict[str, Json] = Field(default_factory=dict)
    second: dict[str, Json] | None = None
    setup: list[Step] = Field(default_factory=list, max_length=10)
    observe: Observation | None = None
    confirmed: Observation | None = None
    lag: Annotated[float, Field(ge=0, le=LONGEST_WAIT)] = 0
    beside: Name | None = None

    @model_validator(mode="after")
    def _of_one_kind(self) -> Self:
        if (self.observe is None) == (self.beside is None):
            raise ValueError("a write needs observe, and a read needs beside; none has both")
        if self.beside and (extra := self.model_fields_set - {"arguments", "beside", "note"}):
            raise ValueError(f"a read has no {min(extra)} of its own")
        return self

    def steps(self) -> list[Step]:
        return [*self.setup, *filter(None, (self.observe, self.confirmed))]


class Plan(Description):
    probes: Annotated[dict[Name, Probe], Field(min_length=1)]

    @model_validator(mode="after")
    def _independent(self) -> Self:
        for name, probe in self.probes.items():
            write = self.probes.get(probe.beside or name)
            if not (write and write.observe):
                raise ValueError(f"{name} is beside {probe.beside}, which is no write of this plan")
            if name in (look.tool for look in (write.observe, write.confirmed) if look):
                raise ValueError(f"{name} cannot be observed by calling {name} itself")
        return self


def swapped(value: Json, old: str, new: str) -> Json:
    """In every text of a JSON value, keys too."""
    if isinstance(value, dict):
        return {name.replace(old, new): swapped(item, old, new) for name, item in value.items()}
    if isinstance(value, list):
        return [swapped(item, old, new) for item in value]
    return value.replace(old, new) if isinstance(value, str) else value
