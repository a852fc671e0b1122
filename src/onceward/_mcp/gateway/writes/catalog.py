"""A server's tools, each with the contract that counts for it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple
from urllib.parse import quote

from ...._contracts import expressions
from ...._contracts.choice import Choice, choose
from ...._contracts.format import CONTRACT, ToolContract
from ...._contracts.objects import object_at
from ...._core.dedup import dedup
from ...._core.dedup.dedup import Nature
from ...._core.dedup.open_blocks import WORKFLOW
from ...._core.dedup.series import SeriesEntry
from ...._core.effect.contract import Contract
from ...._core.errors import Invalid
from ...._core.isolation.profiles import breach
from ...._core.records.identity import LONGEST_ID, Request, canonical, digest, key_forms, shorten
from ...._core.records.types import Json
from ...._core.safety import secrets
from ..ports import Fronted, Rules

_IN_WORKFLOW = {
    "type": "string",
    "description": "The id from onceward_begin, to make this call a part of that workflow.",
}


class Tool(NamedTuple):
    name: str
    definition: Json
    choice: Choice
    contract: Contract
    staged: bool  # in a workflow

    @property
    def terms(self) -> ToolContract:
        return self.choice.contract

    @property
    def joins_workflows(self) -> bool:
        return not self.terms.read_only or self.terms.resource is not None

    @property
    def nature(self) -> Nature:
        return Nature(self.choice.harmless, self.choice.closed_world)

    def keys(self, args: dict[str, Json], given: str | int | None) -> Sequence[str]:
        """Its business key, if it has one, and then the other spellings of that."""
        values = [args.get(name) for name in self.terms.key] if given is None else [given]
        if not values:
            return ()
        key, others = key_forms(self.name, values)
        return (key, *others)

    def entry(self, args: Json, client: str | None, workflow: str | None) -> SeriesEntry:
        bare, tokens = dedup.without_tokens(args)
        fingerprint = digest(canonical([self.name, bare]))
        token = digest(canonical([self.name, args])) if tokens else ""
        entry = SeriesEntry(
            fingerprint, token, shorten(self.name), client, workflow, self.terms.parallel
        )
        return entry._replace(hides_acts=self.nature.hides_acts)

    def request(self, args: dict[str, Json], key: str | None) -> Request:
        found = secrets.in_args(args, self.contract.secret)
        try:
            request = self._request(args, key)
        except expressions.Unworkable as error:
            raise expressions.Unworkable(found.text(str(error))) from None
        found.require_outside(f"the key of {self.name}", key)
        found.require_outside(f"the resource of {self.name}", request.resource)
        return request

    def _request(self, args: dict[str, Json], key: str | None) -> Request:
        terms, scope, approval, fixed = self.terms, {"args": args}, None, list(self.terms.key)
        if terms.approval is True:
            approval = "its tool always needs one"
        elif terms.approval and expressions.value(terms.approval, scope) is not False:
            approval = "its tool's rule asks for one"
        if terms.resource is None:
            return Request(self.contract, key, args, (), None, approval, fixed)
        name = expressions.value(terms.resource, scope)
        if not (isinstance(name, str) and name):
            raise Invalid(f"The resource of {self.name} ({terms.resource}) must come to text.")
        name = name if shorten(name, LONGEST_ID) == name else digest(ascii(name))
        fixed += [arg for arg in args if arg in terms.resource] or list(args)
        return Request(self.contract, key, args, (), name, approval, fixed)


class Catalog:
    def __init__(self, fronted: Fronted, rules: Rules) -> None:
        self.fronted = fronted
        self._rules = rules
        self._listed: Mapping[str, Json] | None = None
        self._tools: dict[str, Tool] = {}

    @property
    def tools(self) -> Mapping[str, Tool]:
        """A new mapping whenever they may have changed."""
        if (listed := self.fronted.server.listed) is not self._listed:
            self._listed, self._tools = listed, {name: self._tool(name, listed) for name in listed}
        return self._tools

    def _tool(self, name: str, listed: Mapping[str, Json]) -> Tool:
        fronted, escaped = self.fronted, quote(name, safe="", errors="backslashreplace")
        known_as = f"{fronted.name}/{escaped if len(escaped) <= 128 else digest(escaped)}"
        known_as += f"@{fronted.place}" if fronted.place else ""
        choice = choose(name, listed, fronted.contracts)
        contract = choice.contract.contract(known_as, fronted.timeout)
        needs_staging = any(breach(profile, contract, False) for profile in self._rules.require)
        return Tool(name, listed[name], choice, contract, choice.contract.staged or needs_staging)

    def shown(self) -> list[Json]:
        return [self._shown(tool) for tool in self.tools.values() if not tool.terms.hidden]

    def _shown(self, tool: Tool) -> Json:
        definition = dict(tool.definition)
        if tool.terms.hook_tools() and isinstance(meta := definition.get("_meta"), dict):
            # Its hooks may be hidden, and behind the gateway they would be asked about other ids.
            definition["_meta"] = {name: item for name, item in meta.items() if name != CONTRACT}
        if self._rules.workflows and (tool.joins_workflows or self.fronted.workspaces):
            schema = object_at(definition, "inputSchema") or {"type": "object"}
            takes = {**object_at(schema, "properties"), WORKFLOW: _IN_WORKFLOW}
            definition["inputSchema"] = {**schema, "properties": takes}
            if tool.staged:
                definition.pop("outputSchema", None)  # a staged call has no output yet
        return definition
