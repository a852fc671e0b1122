"""Counts at the server. It takes nothing from the ledger but which wish an effect was made for."""

import re
from collections import defaultdict

from onceward._core.records.identity import effect_id_in, effect_stream


class Judge:
    flagged = False

    def __init__(self, world):
        self.problems = []
        self._world = world
        self._wishes = {}  # by id, once they have been asked for
        self._latest = {}  # the wish for which each thing was last asked
        self._effects = {}  # the wish that each was made for
        self._responses = defaultdict(list)  # by client: the things that each asked for
        self._ends = defaultdict(set)  # the wishes that came to each
        self._calm = True  # nothing has gone wrong yet

    def writing(self, site, write):
        """No workflow function runs here, so nothing is answered early."""

    def calling(self, client, calls):
        self._responses[client].append([call.wish.what for call in calls])
        for wish, *_ in calls:
            self._wishes[wish.id] = self._latest[wish.what] = wish

    def entering(self, effect_id, args):
        self._effects[effect_id] = self._latest[args["what"]]

    def sending(self, sent_id, wish_id):
        """A request that its client did not make itself is for the wish of its effect."""
        if wish_id:
            self._effects[effect_id_in(sent_id)] = self._wishes[wish_id]
        return self.wish_of(effect_id_in(sent_id))

    def wish_of(self, effect_id):
        return self._effects[effect_id]

    def has_trace(self, wish):
        log = self._world.database.log
        return any(w == wish and log.get(effect_stream(id)) for id, w in self._effects.items())

    def receipts(self, wish):
        return [act.receipt for act in self._world.servers.acts if act.wish == wish.id]

    def beneficiary(self, wish):
        """A re-run that sends a call again may thereby make a repeat that was still wanted."""
        same = (other for other in self._wishes.values() if other.what == wish.what)
        wanting = (other for other in (wish, *same) if not self.receipts(other))
        return wish if wish.tool.has("harmless") else next(wanting, wish)

    def acted(self, wish):
        if len(self.receipts(wish)) > 1 and not wish.tool.has("harmless"):
            self.problems.append(f"duplicate: {wish.id} was done twice")

    def replied(self, client, call, reply):
        wish, world = call.wish, self._world
        world.met.add(f"{world.plan.door} reply: {reply.kind}")
        self._calm = self._calm and reply.kind != "silence" and not world.faults.log
        if reply.kind == "success":
            shown = set(re.findall(r"receipt-\d+\.", reply.text))
            if not self.receipts(wish):
                self.problems.append(f"false success: {wish.id} was not done")
            elif wish not in self._ends["done"] and not shown <= set(self.receipts(wish)):
                self.problems.append(f"false success: {wish.id} got the result of another write")
            return
        if reply.kind == "held":
            self._ends["were held"].add(wish)
        elif reply.kind in ("repeat", "earlier") and not self.has_trace(wish):
            self._ends["were new, and turned back first"].add(wish)
        # With nothing amiss, only the same call twice in a row may be taken for a retry.
        last = self._responses[client][-2:-1]
        is_twice = reply.kind == "repeat" and last and wish.what in last[0]
        if self._calm and not (is_twice and not wish.tool.has("harmless")):
            self.problems.append(f"needless: {wish.id} got {reply.kind}")

    def left_in_doubt(self, wish):
        self._ends["were left in doubt after an error"].add(wish)

    def believed(self, wish):
        """Its client has been told that it is done, by a success or in other words."""
        self._ends["done"].add(wish)
        if not self.receipts(wish):
            self.problems.append(f"false word: {wish.id} is said to be done, and is not")

    def conclude(self):
        world = self._world
        self.problems = list(dict.fromkeys(self.problems))
        for wish in self._wishes.values():
            has = "no contract" if wish.tool.kind in ("none", "harmless") else "a contract"
            ends = [end for end, wishes in self._ends.items() if wish in wishes and end != "done"]
            world.tally.update((f"{world.plan.door}, {has}", end) for end in ("all", *ends))
