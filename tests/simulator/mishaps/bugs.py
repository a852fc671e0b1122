"""Faults to plant in the handling of mishaps. Each shows that one of the judge's rules can fail."""

from onceward._app import results, step, tool
from onceward._core.effect import sharing
from onceward._core.effect.state import Effect
from onceward._core.records import defaults
from onceward._core.workflow import failures
from onceward._core.workflow.state import Workflow
from onceward._runtime.workflow import divergence, mishaps

from ..bugs import Bug

BUGS = {
    "abort on a bug": Bug(
        "unasked undo",
        [
            (
                mishaps.require_decision,
                'if natures == {"deliberate"}',
                'if natures <= {"deliberate", "bug"}',
            )
        ],
        seed=28,
    ),
    "abort on a passing failure": Bug(
        "unasked undo",
        [
            (
                mishaps.require_decision,
                'if natures == {"deliberate"}',
                'if natures <= {"deliberate", "passing"}',
            )
        ],
        seed=1,
    ),
    "abort when new code raises early": Bug(
        "unasked undo", [(divergence.before_abort, "if not frame.expected:", "if True:")], seed=22
    ),
    "let a diverged re-run send": Bug(
        "A1", [(divergence.before_new, "if not frame.outstanding:", "if True:")], seed=74
    ),
    "take a new default for other arguments": Bug(
        "needless hold: diverged",
        [(defaults.Defaults.__init__, "= [path for path in listed", "= [path for path in ()")],
        seed=2,
    ),
    "take a timeout for a bug": Bug(
        "needless hold: bug",
        [(failures.nature_in_step, 'return "passing"', 'return "bug"')],
        seed=1,
    ),
    "recompute a step that raised": Bug(
        "saw otherwise", [(step.recorded, "elif run.keeps_failures:", "elif False:")]
    ),
    "refuse a correction that does not fit": Bug(
        "unasked undo",
        [(tool.Declared.start, 'Reply("not_sent", shorten', 'Reply("refused", shorten')],
        seed=1,
    ),
    "take a person's result as it comes": Bug(
        "wrong result", [(results.of_effect, "return Missing(", "return 0 and Missing(")], seed=294
    ),
    "no crash limit for a workflow": Bug(
        "crash loop",
        [(mishaps.require_no_crash_loop, "if not (code and", "if not (False and")],
        seed=12,
    ),
    "no crash limit for an effect": Bug(
        "crash loop", [(Effect._on_observed, "if old.seen is None", "if False")], seed=41
    ),
    "leave holds alone when new code starts": Bug(
        "stuck", [(Workflow.row, "TOPIC if code and", "TOPIC if False and")], seed=11
    ),
    "forget a caller who gave up": Bug(
        "A1", [(sharing.join, "effect.resolved and not effect.missed", "effect.resolved")], seed=58
    ),
}
