"""Rolls out releases: the plan's change, perhaps its rollback, and then the right code."""

from onceward._core.records.identity import is_workflow, workflow_stream

from .plan import DIVERGING, FIRST, Release

LATEST = 2.0  # when the change goes out, if no work has come to the plan's moment


class Deploys:
    def __init__(self, world):
        self.current = FIRST
        self.under_way = 0  # workers that are yet to be replaced
        self.releases = {}  # by lease
        self._world, self._plan = world, world.plan
        self._changed = False
        self._to_come = 1
        self._writes = world.random.randrange(2, 14)  # before it strikes open work
        world.clock.after(LATEST, self._change)

    @property
    def are_over(self):
        return not (self._to_come or self.under_way)

    def writing(self, site, write):
        self.releases[write.epoch] = site.release
        self._writes -= 1
        moments = {_moment(part.stream, part.row) for part in write.parts}
        if self._plan.moment in moments and (self._plan.moment != "open" or self._writes < 0):
            self._world.clock.after(0.003, self._change)

    def way_of(self, id):
        """The change of the last release that took the workflow further, less any fault in it."""
        facts = self._world.database.log.get(workflow_stream("shop", id), ())
        askers = (self.releases[fact.epoch] for fact in facts if fact.record.kind == "asked")
        change = [FIRST, *(release for release in askers if not release.mended)][-1].change
        return change if change in DIVERGING and change != "raises early" else FIRST.change

    def _change(self):
        if self._changed:
            return
        self._changed, plan = True, self._plan
        mended = Release("3", mended=True)
        for after, release in ((plan.rolled_back_after, FIRST), (plan.mended_after, mended)):
            if after is not None:
                self._to_come += 1
                self._world.clock.after(after, self._roll, release)
        self._roll(Release("2", plan.change))

    def _roll(self, release):
        world, self.current = self._world, release
        self._to_come -= 1
        what = "mended" if release.mended else "rollback" if release is FIRST else release.change
        world.note(f"deploy: {what}")
        lines = world.database.index.items()
        if moments := {_moment(stream, line) for stream, line in lines} - {None}:
            world.met.add(f"deploy: {what}")
            world.met.update(f"deploy under {moment} work" for moment in moments)
        for site in world.serving():
            self.under_way += 1
            world.clock.after(self._plan.overlap * world.random.random(), self._replace, site)

    def _replace(self, old):
        """The new worker is up before the old one is told to stop."""
        world = self._world
        if old not in world.serving() or old.release is self.current:
            self.under_way -= 1
            return
        old.successor = world.add_site()
        world.clock.after(self._plan.overlap * world.random.random(), self._retire, old)

    def _retire(self, old):
        self.under_way -= 1
        if self._world.random.random() < 0.3:
            self._world.kill(old)
        else:
            old.spawn(type(old).stop)


def _moment(stream, line):
    if line.held_at is not None and line.owner is None and line.topic != "residue":
        return "held"
    return line.state if is_workflow(stream) and line.state in ("open", "committing") else None
