"""Whether the hooks that list providers' records are being run, and succeed."""

from .visit import Finding, Findings, Visit

GRACE = 3600  # seconds, for a provider's outage or a deploy to pass


async def listings(visit: Visit) -> Findings:
    rows = await visit.ask("doctor_listings", grace=GRACE)
    for app, tool, overdue, done, row in rows:
        what = f"the undo of {tool.removesuffix(':undo')}" if tool.endswith(":undo") else tool
        last = f"the last that succeeded was {done} ago" if done else "none has succeeded"
        state = f"is {overdue} overdue" if overdue else "fails"
        text = (
            f"The listing of the records of {what} in {app} {state}, and {last}. "
            "Meanwhile no duplicate is noticed."
        )
        mend = "Run a worker that has its hook" if overdue else "The workers' logs say why"
        forget = f"DELETE FROM onceward.listings WHERE (app, tool) = {row}"
        yield Finding("warning", text, f"{mend}. If the hook was removed, as the owner: {forget}")
    if not rows:
        yield Finding("ok", "No listing of a provider's records keeps failing, or is overdue.")
