"""The document that `onceward chaos --json` prints. Every row is there, even if it is all zeros.

The fields that their names do not explain:

- effects: how many times something took effect at the provider, undos included.
- anomalies_exercised: A1 to A4, and each other that had a case. A zero for the rest says nothing.
- cases: what there was to judge. A5: effects under speculation-safe, reservations aside. A6:
  dependencies of committed effects. A7: writes to an account that several deals wrote to. A8:
  reactions. unasked_undo: undos. needless_hold: jobs that met a harmless deploy.
- held: orders and deals that were held at the end of their cycle.
- dropped: sends that the provider dropped as too late for their contract.
- mishaps: how many jobs each `struck`, and how many of those it `held` for a time.
- deploys: jobs by where they waited when their deploy came, and cycles by their remedy.
- bystanders_held: workflows held as `crashed` that had killed nothing. They are not judged, since a
  lease that lapses on a busy host counts as a death too.
- commands: those that the operator ran.
- broken_contracts: requests `injected`, the `duplicates` that came of them, those whose late reply
  a worker has `seen`, those that are `listable`, and those of either sort that are `flagged`.
- bus: `tries` counts handlers that began, and `handlers_struck` the faults that met a running one.
- waits: all figures of that part. Only its power cuts also count elsewhere. Under `limits`,
  `at_limit` counts the requests that took a limit's last place, and `excused` those that came late.
- restores: for each kind, the effects that the provider had and the backup lacked, the cycles that
  ended in quarantine, and the workflows that then waited for a person.
- remote: all figures of that part. `agents` counts cycles by their agents' language, and
  `messages_lost` the requests, replies and connections that links lost. Work is `abandoned` if it
  has no key and its caller was killed.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from ..checker import ANOMALIES
from . import audit, books, hooks, restores, terms, undos
from .bus import verdict
from .bus.plan import Kind
from .deals import Scene
from .judge import Result
from .mishaps import verdict as mishaps
from .mishaps.plan import Mishap, Stage
from .models import plan as models
from .models import shop
from .models.verdict import COUNTS, SHARES
from .outcomes import ENDED, FAILURES, HELD
from .plan import DOUBLED, KEY_EXPIRY, OUTAGE, OVERDUE, UNTIL_EXPIRY
from .provider import Fault
from .remote import plan as remote
from .script import Blow
from .waits import limits
from .waits import verdict as waits
from .waits.plan import Kind as WaitKind
from .waits.plan import Limit

BREACH_COUNTS = ("injected", "duplicates", "seen", "listable", "flagged")


def document(
    seed: int, results: list[Result], obstacle: str | None, seconds: float
) -> dict[str, Any]:
    counts: Counter[str] = Counter()
    for result in results:
        counts.update(result.counts)

    def row(path: str, names: Iterable[str]) -> dict[str, int]:
        return {name: counts[f"{path}/{name}"] for name in names}

    def provider(kind: str) -> dict[str, Any]:
        held = row(f"providers/{kind}", HELD)
        rest = row(f"providers/{kind}", (*ENDED, *FAILURES)) | {"held": sum(held.values())}
        return {"workflows": sum(rest.values()), **rest, "held_as": held}

    def scene(name: str) -> dict[str, int]:
        ends = row(f"scenes/{name}", ("committed", "aborted", "held", *FAILURES))
        return {"workflows": sum(ends.values()), **ends}

    def mishap(name: str) -> dict[str, Any]:
        ends, struck = row(f"mishaps/{name}", mishaps.OUTCOMES), counts[f"mishaps/{name}/struck"]
        held = counts[f"mishaps/{name}/held"]
        share = round(held / struck, 3) if struck else None
        met = {"struck": struck, "held": held, "share_held": share}
        return {"workflows": sum(ends.values()), **met, **ends}

    def door(name: str) -> dict[str, Any]:
        numbers = row(f"models/{name}", COUNTS)
        writes = numbers["writes"]
        shares = {f"share_{n}": round(numbers[n] / writes, 3) if writes else None for n in SHARES}
        return numbers | shares

    def remote_work(path: str) -> dict[str, Any]:
        ends = row(f"remote/{path}", remote.OUTCOMES)
        total = sum(ends.values())
        return {
            "work": total,
            **ends,
            "share_held": round(ends["held"] / total, 3) if total else None,
        }

    providers = {kind: provider(kind) for kind in terms.ORDER_KINDS}
    scenes = {str(name): scene(name) for name in Scene}
    jobs = {str(name): mishap(name) for name in Mishap}
    own = (undos.UNASKED_UNDO, mishaps.NEEDLESS_HOLD)
    anomalies, cases = (*ANOMALIES, *own), row("cases", (*audit.CASES, *own))
    totals = {
        name: sum(numbers[name] for numbers in (*providers.values(), *scenes.values()))
        for name in ("workflows", "held", *FAILURES)
    }
    for name in ("workflows", *FAILURES):  # no job is left held
        totals[name] += sum(numbers[name] for numbers in jobs.values())
    failures = [failure(r) for r in sorted(results, key=lambda r: r.seed) if r.problems]
    return {
        "ok": not failures,
        "seed": seed,
        "cycles": counts["cycles"],
        **totals,
        "anomalies": row("anomalies", anomalies),
        "anomalies_exercised": [name for name in anomalies if cases.get(name, True)],
        "cases": cases,
        "violations": row("violations", (*audit.VIOLATIONS, *mishaps.VIOLATIONS)),
        **{n: counts[n] for n in ("effects", "acknowledged", "lost", "bad_seals", "dropped")},
        "power_cuts": sum(counts[f"{p}faults/{Blow.POWER_CUT}/injected"] for p in ("", "waits/")),
        "no_power_cuts_because": obstacle,
        "providers": providers,
        "scenes": scenes,
        "deals_aborted": row("deals_aborted", books.ABORTED),
        "deals_held": row("deals_held", books.HELD),
        "features": row("features", audit.FEATURES),
        "mishaps": jobs,
        "deploys": row("deploys", (*map(str, Stage), *mishaps.REMEDIES.values())),
        **{name: counts[name] for name in ("bystanders_held", "commands")},
        "faults": {
            str(fault): row(f"faults/{fault}", ("injected", "in_flight"))
            for fault in (*Fault, OUTAGE, KEY_EXPIRY, UNTIL_EXPIRY, *Blow)
        },
        "broken_contracts": {
            str(how): row(f"broken_contracts/{how}", BREACH_COUNTS)
            for how in (OVERDUE, DOUBLED, Blow.SEND_AFTER_FREEZE)
        },
        "hooks": row("hooks", hooks.COUNTS),
        "bus": {
            "messages": {str(k): row(f"bus/messages/{k}", ("sent", "applied")) for k in Kind},
            "tries": counts["bus/tries"],
            "violations": row("bus/violations", verdict.VIOLATIONS),
            "faults": row("bus/faults", verdict.FAULTS),
            "handlers_struck": row("bus/handlers_struck", map(str, Blow)),
        },
        "waits": {
            "workflows": {str(k): row(f"waits/workflows/{k}", waits.OUTCOMES) for k in WaitKind},
            "judged": row("waits/judged", waits.JUDGED),
            "limits": {str(name): row(f"waits/limits/{name}", limits.COUNTS) for name in Limit},
            "violations": row("waits/violations", waits.VIOLATIONS),
            "anomalies": row("waits/anomalies", (*ANOMALIES, mishaps.NEEDLESS_HOLD)),
            "faults": {
                str(fault): row(f"waits/faults/{fault}", ("injected", "in_flight"))
                for fault in (*Fault, *Blow)
                if fault is not Fault.HALF_APPLIED
            },
            **row("waits", ("effects", "acknowledged", "lost", "bad_seals", "bystanders_held")),
        },
        "restores": {str(r): row(f"restores/{r}", restores.COUNTS) for r in restores.Restore},
        "remote": {
            "agents": row("remote/agents", remote.LANGUAGES),
            "sorts": {sort: remote_work(f"sorts/{sort}") for sort in remote.SORTS},
            "providers": {kind: remote_work(f"providers/{kind}") for kind in terms.KINDS},
            "anomalies": row("remote/anomalies", (*ANOMALIES, undos.UNASKED_UNDO)),
            "violations": row("remote/violations", remote.VIOLATIONS),
            "faults": {
                str(fault): row(f"remote/faults/{fault}", ("injected", "in_flight"))
                for fault in (*Fault, *remote.Blow)
            },
            "undos": counts[f"remote/cases/{undos.UNASKED_UNDO}"],
            **row("remote", ("effects", "messages_lost", "lost", "bad_seals")),
        },
        "models": {
            "doors": {name: door(name) for name in map(str, models.DOORS)},
            "faults": row("models/faults", map(str, (*shop.Fault, *models.Blow))),
        },
        "failures": failures,
        "seconds": round(seconds, 1),
    }


def failure(result: Result) -> dict[str, Any]:
    again = f"onceward chaos --cycles 1 --seed {result.seed}"
    return {"seed": result.seed, "problems": result.problems, "kept": result.kept, "again": again}
