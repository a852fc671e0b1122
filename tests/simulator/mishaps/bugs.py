"""Bugs to plant in the handling of mishaps. Each shows that one of the judge's rules can fail."""

from onceward._app import results
from onceward._core.effect import changes, evidence
from onceward._core.records import defaults
from onceward._core.workflow import failures
from onceward._core.workflow.state import Workflow
from onceward._runtime.workflow import divergence, mishaps
from onceward._runtime.workflow.run import Run

from ..planting import Bug, always, does_nothing, giving, instead


def _as_deliberate(nature):
    return {mishaps._natures: giving(lambda found: found - {nature} | {"deliberate"})}


def _knowing_no_defaults(init, self, listed):
    init(self, [path for path in listed if path.startswith((defaults.OPTIONAL, defaults.DECIMAL))])


async def _recalling_no_failure(recall, *args):
    slot, answer, failure = await recall(*args)
    return (slot, None, None) if failure else (slot, answer, None)


def _misfit_as_refusal(observed, effect, number, reply, ended):
    return observed(
        effect, number, reply._replace(seen="refused") if reply.misfit else reply, ended
    )


def _counting_no_losses(observed, effect, body, fact):
    observed(effect, body, fact)
    effect.losses = ()


BUGS = {
    "abort on a bug": Bug("unasked undo", _as_deliberate("bug"), seed=28),
    "abort on a passing failure": Bug("unasked undo", _as_deliberate("passing"), seed=1),
    "abort when new code raises early": Bug(
        "unasked undo", {divergence.before_abort: does_nothing}, seed=22
    ),
    "let a diverged re-run send": Bug("A1", {divergence.before_new: does_nothing}, seed=74),
    "take a new default for other arguments": Bug(
        "needless hold: diverged", {defaults.Defaults.__init__: _knowing_no_defaults}, seed=2
    ),
    "take a timeout for a bug": Bug(
        "needless hold: bug", {failures.nature_in_step: instead("passing", "bug")}, seed=1
    ),
    "recompute a step that raised": Bug("saw otherwise", {Run.recall: _recalling_no_failure}),
    "refuse a correction that does not fit": Bug(
        "unasked undo", {evidence.observed: _misfit_as_refusal}, seed=1
    ),
    "take a person's result as it comes": Bug(
        "wrong result",
        {results._stands_for_none: always(True), results.restored: instead(None, 0)},
        seed=294,
    ),
    "no crash limit for a workflow": Bug(
        "crash loop", {mishaps.require_no_crash_loop: always(None)}, seed=12
    ),
    "no crash limit for an effect": Bug(
        "crash loop", {changes._on_observed: _counting_no_losses}, seed=41
    ),
    "leave holds alone when new code starts": Bug(
        "stuck", {Workflow.row: giving(lambda row: row._replace(topic=None))}, seed=11
    ),
    "forget a caller who gave up": Bug("A1", {changes._miss: always(None)}, seed=58),
}
