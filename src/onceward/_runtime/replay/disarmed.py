"""An app's code with none of its tools' functions, and none of its schedules."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NoReturn

from ..._core.effect.contract import BUILT_IN, Contract
from ..._core.effect.evidence import Reply
from ..._core.effect.limits import NONE
from ..._core.workflow.replay import NotInReplay
from ..ports import Code, Order, ToolCode


def disarmed(code: Code) -> Code:
    return code._replace(tools=_Tools(code.tools), schedules={})


class _Tool:
    def __init__(self, contract: Contract) -> None:
        self.contract = replace(contract, limits=NONE)
        self.undo_code = _Tool(contract.undo) if contract.undo else None

    def can(self, hook: str, live: Any) -> bool:
        return True

    def start(self, order: Order, done: Callable[[Reply, Any], None]) -> NoReturn:
        raise NotInReplay("runs no tool")


class _Tools(Mapping[str, ToolCode]):
    """A view, since code may declare more tools as it runs."""

    def __init__(self, declared: Mapping[str, ToolCode]) -> None:
        self._declared = declared

    def __getitem__(self, name: str) -> ToolCode:
        return _Tool(BUILT_IN.get(name) or self._declared[name].contract)

    def __iter__(self) -> Iterator[str]:
        return iter([*BUILT_IN, *self._declared])

    def __len__(self) -> int:
        return len(BUILT_IN) + len(self._declared)
