"""What keeps dead rows alive. Each change of a stream leaves one, which sweeps must step over."""

from typing import NamedTuple

from .visit import Finding, Findings, Visit

# In transactions, since a role without pg_read_all_stats cannot see how old another's is in time.
OLD = 1_000
FAR_TOO_OLD = 1_000_000
MOST_NAMED = 5


class Holder(NamedTuple):
    kind: str
    name: str
    age: int
    role: str | None
    database: str | None
    application: str | None
    open_for: str | None

    def __str__(self) -> str:
        if self.kind == "slot":
            return f"the replication slot {self.name}"
        if self.kind == "standby":
            return f"feedback from the standby {self.name}"
        facts = {
            "role": self.role,
            "database": self.database,
            "application": self.application,
            "open for": self.open_for,
        }
        known = ", ".join(f"{label} {value}" for label, value in facts.items() if value)
        noun = "session" if self.kind == "session" else "the prepared transaction"
        return f"{noun} {self.name} ({known})"


_ON_STANDBY = "End the long query on the standby, or set hot_standby_feedback=off there."
_FIXES = {
    "session": "End its transaction, or: SELECT pg_terminate_backend({})",
    "prepared": "Have its coordinator finish it or, in its database: ROLLBACK PREPARED {}",
    "slot": _ON_STANDBY + " If the standby is gone for good: SELECT pg_drop_replication_slot('{}')",
    "standby": _ON_STANDBY,
}


async def vacuum(visit: Visit) -> Findings:
    values = await visit.settings()
    if "off" in (values["autovacuum"], values["track_counts"]):
        text = "Autovacuum does not run, so workers get slower as dead rows pile up."
        yield Finding("warning", text, "Set autovacuum=on and track_counts=on.")
    for (table,) in await visit.ask("doctor_unvacuumed"):
        fix = f"ALTER TABLE onceward.{table} RESET (autovacuum_enabled)"
        yield Finding("warning", f"Autovacuum is off for onceward.{table}.", fix)
    holders = [Holder(*row) for row in await visit.ask("doctor_horizon", most=MOST_NAMED)]
    blockers = [holder for holder in holders if holder.age >= OLD]
    for blocker in blockers:
        yield Finding(
            "fault" if blocker.age >= FAR_TOO_OLD else "warning",
            f"Vacuum is blocked by {blocker}, which is {blocker.age:,} transactions old. Workers "
            "get slower for as long as it lasts.",
            _FIXES[blocker.kind].format(blocker.name),
        )
    if not blockers:
        oldest = f" The oldest snapshot is held by {holders[0]}." if holders else ""
        yield Finding("ok", f"Nothing has blocked vacuum for {OLD:,} transactions.{oldest}")
