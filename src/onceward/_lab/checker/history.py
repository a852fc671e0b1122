"""Puts events in order, and gathers what they say of each effect and workflow."""

import copy
import math
from collections.abc import Iterable

from .model import NEVER, OUTCOMES, Askers, Effect, Event, Lapses, Malformed, Workflow, as_bits

# These state facts that hold throughout, and so need no time.
TIMELESS = frozenset(("witness", "profile", "commute", "depend", "ask", "required"))

# An effect's operations are visited at each of its attempts, and each time it comes to stand.
# Refusing an effect with more than this of both keeps the time linear.
MANY = 100


def _order(events: list[Event]) -> list[int]:
    times: list[float] = []
    timed = None
    for place, event in enumerate(events):
        at = event.get("at")
        times.append(math.inf if at is None else at)
        if timed is not (at is not None) and event["event"] not in TIMELESS:
            if timed is not None:
                this, others = ("no", "one") if timed else ("an", "none")
                raise Malformed(place, f"it has {this} `at`, but earlier events have {others}")
            timed = at is not None
    places = range(len(events))
    return sorted(places, key=times.__getitem__) if timed else list(places)


class History:
    def __init__(self, given: list[Event], profiles: Iterable[str]) -> None:
        self.places = _order(given)
        self.events = [given[place] for place in self.places]
        self.profiles = as_bits(profiles)  # those that bind every workflow
        self.in_force = 0  # the profiles that bind any effect
        self.effects: dict[str, Effect] = {}
        self.workflows: dict[str, Workflow] = {}
        self.operations: dict[str, list[Effect]] = {}
        # Two effects that stood at once, with their operation and the two events.
        self.overlaps: dict[Effect, list[tuple[Effect, str, int, int]]] = {}
        self.required: list[int] = []
        self.depends: list[int] = []
        self._aliases = {e["sent_as"]: e["effect"] for e in given if e.get("sent_as")}
        self._groups: dict[tuple[str, str], str] = {}
        self._witnesses: dict[str | None, int] = {}  # None stands for all tools
        self._asks: list[int] = []
        self._world: list[int] = []
        self._named: dict[tuple[str, Effect], None] = {}  # a set that keeps its order
        self._lapses: dict[Effect | str, Lapses] = {}

        for rank, event in enumerate(self.events):
            read = _READERS.get(event["event"])
            if read is None:
                raise Malformed(self.places[rank], f"unknown event {event['event']!r}")
            read(self, rank, event)
        self._settle_witnesses()
        self._settle_operations(self._settle_askers())
        self._replay_world()
        for effect in self.effects.values():
            effect.conclude(self.events)

    def effect(self, id: str) -> Effect:
        id = self._aliases.get(id, id)
        effect = self.effects.get(id)
        if effect is None:
            effect = self.effects[id] = Effect(id)
        return effect

    def workflow(self, name: str) -> Workflow:
        workflow = self.workflows.get(name)
        if workflow is None:
            workflow = self.workflows[name] = Workflow(name)
        return workflow

    def group(self, effect: Effect) -> str | None:
        own = self._groups.get(("effect", effect.id))
        return own or self._groups.get(("tool", effect.tool or ""))

    def witness(self, tool: str | None) -> int:
        """The event that vouches for the world's records of a tool."""
        return self._witnesses.get(tool, self._witnesses.get(None, NEVER))

    def witness_of_unsent(self, tool: str | None) -> int:
        """What nobody sent may name no tool. It is covered if all that was sent is."""
        return self.witness(tool) if tool else self._witness_of_all

    def is_decided(self, effect: Effect, attempt: int) -> bool:
        """Whether a workflow that asked for it was decided, and had not aborted, by then."""
        if effect.askers and effect.askers.decision < attempt:
            return True
        keys: tuple[Effect | str, ...] = (effect, *effect.operations)
        return any(self._lapses[key].cover(attempt) for key in keys if key in self._lapses)

    def _name(self, rank: int, effect: Effect) -> None:
        if operation := self.events[rank].get("operation"):
            self._named[operation, effect] = None

    def _on_witness(self, rank: int, event: Event) -> None:
        tools = event.get("tools")
        self._witnesses.update(dict.fromkeys([None] if tools is None else tools, rank))

    def _on_profile(self, rank: int, event: Event) -> None:
        bound = self.workflow(event["workflow"]) if event.get("workflow") else self
        bound.profiles |= as_bits(event["require"])

    def _on_commute(self, rank: int, event: Event) -> None:
        kind = "effect" if event.get("effect") else "tool"
        group = self._groups.setdefault((kind, event[kind]), event["group"])
        if group != event["group"]:
            raise Malformed(self.places[rank], f"this {kind} is already in another group")

    def _on_depend(self, rank: int, event: Event) -> None:
        self.depends.append(rank)
        self.effect(event["on"])
        if event.get("effect"):
            self.effect(event["effect"])

    def _on_externalize(self, rank: int, event: Event) -> None:
        self._world.append(rank)
        effect = self.effect(event["effect"])
        effect.tool = event.get("tool") or effect.tool
        effect.resource = effect.resource or event.get("resource")
        self._name(rank, effect)

    def _on_neutralize(self, rank: int, event: Event) -> None:
        self._world.append(rank)
        self.effect(event["effect"])

    def _on_react(self, rank: int, event: Event) -> None:
        effect = self.effect(event["effect"])
        effect.reaction = min(effect.reaction, rank)

    def _on_attempt(self, rank: int, event: Event) -> None:
        effect = self.effect(event["effect"])
        if event.get("sent_as") and self._aliases[event["sent_as"]] != event["effect"]:
            raise Malformed(self.places[rank], "another effect has the same `sent_as`")
        effect.attempt(rank, event.get("attempt"))
        effect.tool = effect.tool or event.get("tool")
        self._name(rank, effect)
        if event.get("resource"):
            effect.resource = event["resource"]
        if event.get("provisional"):
            effect.provisional = True
        if event.get("workflow"):
            self._asks.append(rank)

    def _on_observe(self, rank: int, event: Event) -> None:
        if event["outcome"] not in OUTCOMES:
            raise Malformed(self.places[rank], f"unknown outcome {event['outcome']!r}")
        self.effect(event["effect"]).observe(rank, event.get("attempt"), event["outcome"])

    def _on_compensate(self, rank: int, event: Event) -> None:
        by = self.effect(event["by"]) if event.get("by") else None
        self.effect(event["effect"]).compensate(rank, by)

    def _on_ask(self, rank: int, event: Event) -> None:
        self._asks.append(rank)
        if event.get("effect"):
            effect = self.effect(event["effect"])
            effect.tool = effect.tool or event.get("tool")
            self._name(rank, effect)

    def _on_required(self, rank: int, event: Event) -> None:
        self._on_ask(rank, event)
        self.required.append(rank)

    def _on_decide(self, rank: int, event: Event) -> None:
        workflow = self.workflow(event["workflow"])
        workflow.decide = min(workflow.decide, rank)

    def _on_commit(self, rank: int, event: Event) -> None:
        workflow = self.workflow(event["workflow"])
        workflow.commit = min(workflow.commit, rank)

    def _on_abort(self, rank: int, event: Event) -> None:
        workflow = self.workflow(event["workflow"])
        workflow.abort = min(workflow.abort, rank)
        for id in event.get("residue") or ():
            self.effect(id).residue = min(self.effect(id).residue, rank)

    def _settle_witnesses(self) -> None:
        self._witness_of_all = self._witnesses.get(
            None, max(self._witnesses.values(), default=NEVER)
        )
        unsent = []
        for effect in self.effects.values():
            effect.witnessed = self.witness(effect.tool) != NEVER
            if not (effect.witnessed or effect.tool or effect.attempts or effect.known != NEVER):
                unsent.append(effect)
            elif not effect.witnessed:
                self._witness_of_all = NEVER
        for effect in unsent:
            effect.witnessed = self._witness_of_all != NEVER

    def _replay_world(self) -> None:
        # A list, since finding a dict's first key after many deletions takes linear time.
        stacks: dict[str, list[tuple[Effect, int]]] = {}
        for rank in self._world:
            event = self.events[rank]
            effect = self.effect(event["effect"])
            instance = None if event.get("instance") is None else str(event["instance"])
            if event["event"] == "neutralize":
                effect.neutralize(rank, instance, bool(event.get("partial")))
                continue
            if not effect.standing:
                self._limit(effect, effect.times_stood + 1, rank)
                for operation in effect.operations:
                    stack = stacks.setdefault(operation, [])
                    while stack and not stack[-1][0].standing:
                        stack.pop()
                    if stack:
                        other, since = stack[-1]
                        self.overlaps.setdefault(effect, []).append((other, operation, since, rank))
                    if effect.witnessed:
                        stack.append((effect, rank))
            effect.externalize(rank, instance, bool(event.get("partial")))

    def _settle_askers(self) -> dict[str, Askers]:
        lapsed: dict[Effect | str, list[Workflow]] = {}
        by_operation: dict[str, Askers] = {}
        self.in_force = self.profiles
        for rank in self._asks:
            event = self.events[rank]
            workflow = self.workflow(event["workflow"])
            workflow.profiles |= self.profiles
            self.in_force |= workflow.profiles
            askers = Askers(workflow, rank)
            if workflow.decision < workflow.abort < NEVER:
                key = self.effect(event["effect"]) if event.get("effect") else event["operation"]
                lapsed.setdefault(key, []).append(workflow)
            if not event.get("effect"):
                by_operation.setdefault(event["operation"], askers).add(askers)
            elif (effect := self.effect(event["effect"])).askers:
                effect.askers.add(askers)
            else:
                effect.askers = askers
        self._lapses = {key: Lapses(workflows) for key, workflows in lapsed.items()}
        return by_operation

    def _settle_operations(self, asked: dict[str, Askers]) -> None:
        for operation, effect in self._named:
            self.operations.setdefault(operation, []).append(effect)
        shared: dict[Effect, list[str]] = {}
        for operation, effect in self._named:
            askers = asked.get(operation)
            if askers or len(self.operations[operation]) > 1:
                shared.setdefault(effect, []).append(operation)
            if askers and effect.askers:
                effect.askers.add(askers)
            elif askers:
                effect.askers = copy.copy(askers)  # its other operations add to it
        for effect, operations in shared.items():
            effect.operations = tuple(operations)
            self._limit(effect, effect.attempts, effect.last_attempt)

    def _limit(self, effect: Effect, times: int, rank: int) -> None:
        if min(times, len(effect.operations)) > MANY:
            cause = f"this effect has over {MANY} shared operations, and went out over {MANY} times"
            raise Malformed(self.places[rank], cause)


_READERS = {name[4:]: read for name, read in vars(History).items() if name.startswith("_on_")}
