"""Which of an app's MCP servers are one server, as far as the ledger knows.

A server is known by its name and by a digest of where it runs, as `name@place`. A new token
changes that, and so does another account, and nothing that a gateway can see tells the two apart.
So such servers may be one until a person has said.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar, Literal

from ..effect.contract import Contract
from ..effect.state import Effect
from ..errors import Conflict, Invalid
from ..records.identity import digest, shorten
from ..records.plain import Changes, Plain
from ..records.types import Fact, Json, Record

SERVERS = "series:servers:"  # starts the name of such a stream

Kinship = Literal["same", "maybe", "different"]


def stream_of(app: str) -> str:
    return SERVERS + digest(app)


def ref(name: str, place: str) -> str:
    return f"{name}@{place}" if place else name


def name_in(server: str) -> str:
    return server.partition("@")[0]


def server_of(effect: Effect) -> str:
    """The server that a gateway's write was for."""
    tool, _, place = effect.contract.tool.partition("@")
    return ref(tool.rpartition("/")[0], place)


def tool_in(contract: Contract) -> str:
    """Its name at whichever server."""
    return contract.tool.partition("@")[0].rpartition("/")[2]


class Servers(Plain):
    programs: Mapping[str, str] = {}  # a word for the program or host of each that was fronted
    seen_at: Mapping[str, float] = {}  # when each was first
    groups: Mapping[str, frozenset[str]] = {}  # all that are known to be one with each
    apart: frozenset[frozenset[str]] = frozenset()  # pairs that are known to differ

    def _on_seen(self, body: dict[str, Json], fact: Fact) -> None:
        server = body["server"]
        self.programs = {**self.programs, server: body["program"]}
        self.seen_at = {server: fact.at, **self.seen_at}
        self._unite(server, *body["formerly"])
        self.apart |= {frozenset((server, other)) for other in body["beside"]}

    def _on_compared(self, body: dict[str, Json], fact: Fact) -> None:
        if body["same"]:
            self._unite(*body["servers"])
        else:
            self.apart |= {frozenset(body["servers"])}

    def _unite(self, *servers: str) -> None:
        group = frozenset().union(*map(self.group, servers))
        self.groups = {**self.groups, **dict.fromkeys(group, group)}

    def group(self, server: str) -> frozenset[str]:
        return self.groups.get(server) or frozenset((server,))

    def kinship(self, one: str, other: str) -> Kinship:
        ours, theirs = self.group(one), self.group(other)
        if other in ours:
            return "same"
        both_have_ids = all(any("@" not in server for server in g) for g in (ours, theirs))
        if both_have_ids or self._differ(ours, theirs):
            return "different"
        return "different" if self._marks(ours).isdisjoint(self._marks(theirs)) else "maybe"

    def _differ(self, ours: frozenset[str], theirs: frozenset[str]) -> bool:
        return any(pair & ours and pair & theirs for pair in self.apart)

    def _marks(self, group: Iterable[str]) -> set[tuple[str, str]]:
        names = {("name", name_in(server)) for server in group}
        return names | {("program", self.programs[s]) for s in group if self.programs.get(s)}

    def kin(self, server: str) -> list[str]:
        """The others that it is or may be."""
        others = sorted({*self.programs, *self.groups} - {server})
        return [other for other in others if self.kinship(server, other) != "different"]

    def seen(
        self, server: str, program: str, formerly: Sequence[str], beside: Sequence[str]
    ) -> Record | None:
        """`beside` are fronted with it, so their owner takes them for other servers."""
        new = [other for other in beside if frozenset((server, other)) not in self.apart]
        new = [other for other in new if other not in self.group(server)]
        if server in self.programs and not new:
            return None
        formerly = () if server in self.programs else formerly
        body = {"server": server, "program": program, "formerly": list(formerly), "beside": new}
        return Record("seen", "", body)

    def compared(self, one: str, other: str, same: bool, by: str) -> Record | None:
        """A person's word. None if it is known already."""
        known = {*self.programs, *self.groups}
        names = set(map(name_in, known))
        for server in (one, other):
            # A write's own record can name a place that no gateway has entered here.
            if server not in known and not ("@" in server and name_in(server) in names):
                raise Invalid(
                    f"There is no server {shorten(server)!r}. `onceward servers` lists them."
                )
        ours, theirs = self.group(one), self.group(other)
        if (other in ours) if same else self._differ(ours, theirs):
            return None
        if other in ours or self._differ(ours, theirs):
            how = "different servers" if same else "one server"
            raise Conflict(f"{one} and {other} are on record as {how}. Nothing was recorded.")
        return Record("compared", "", {"servers": [one, other], "same": same, "by": by})

    CHANGES: ClassVar[Changes] = {"seen": _on_seen, "compared": _on_compared}
