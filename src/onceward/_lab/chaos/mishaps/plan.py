"""A cycle's jobs, the workflows that meet a mishap, as a function of its seed."""

import enum
import random
from typing import NamedTuple

from .. import terms
from ..provider import Terms

PRICE, NEW_PRICE = 900, 950
CHARGE, TILL, REFUND = "charge", "till", "refund"  # the till is a black box
DEPOSIT, BALANCE, POSTAGE, INSURANCE, FALLBACK = (
    "deposit",
    "balance",
    "postage",
    "insurance",
    "fallback",
)


class Mishap(enum.StrEnum):
    OPTIONAL_PARAMETER = "deploy: new optional parameter"
    MODEL_FIELD = "deploy: new optional model field"
    CHANGED_DEFAULT = "deploy: changed default"
    CHANGED_ARGUMENTS = "deploy: changed arguments"
    RENAMED_TOOL = "deploy: renamed tool"
    ADDED_EFFECT = "deploy: added effect"
    RAISES_EARLY = "deploy: code that raises early"
    BUG = "bug"
    STEP_FLAKY = "step fails in passing"
    STEP_DOWN = "step keeps failing"
    STEP_CAUGHT = "step raises and is caught"
    STEP_KILLS = "step kills its worker"
    NO_RESULT = "happened, with no result"
    WRONG_RESULT = "result that does not fit"
    WRONG_CORRECTION = "correction that does not fit"
    REPEATED = "repeated decision"

    @property
    def workflow(self) -> str:
        return self.name.lower()

    def tool(self, step: str) -> str:
        return terms.tool(self.workflow, step)


_ALL = tuple(Mishap)
HARMLESS, HARMFUL, OF_CODE, CARELESS = _ALL[:3], _ALL[3:7], _ALL[7:12], _ALL[12:]
AT_THE_TILL = (Mishap.NO_RESULT, Mishap.WRONG_RESULT, Mishap.REPEATED)
# What a mended release keeps. For the last two, the operator says to go on.
MEANT = (*HARMLESS, Mishap.CHANGED_ARGUMENTS, Mishap.ADDED_EFFECT)

TERMS = {
    mishap.tool(step): Terms() if step == TILL else Terms(dedupes_for=terms.LONG_WINDOW)
    for mishap in Mishap
    for step in (CHARGE, TILL, REFUND)
}


class Release(enum.StrEnum):
    OLD = "old"
    NEW = "new"
    MENDED = "mended"

    def has(self, mishap: Mishap) -> bool:
        """Whether its code has that change."""
        return self is Release.NEW or (self is Release.MENDED and mishap in MEANT)


class Stage(enum.StrEnum):
    """Where a job waits while the workers are replaced."""

    OPEN = "open"
    HELD = "held"
    COMMITTING = "committing"


class Job(NamedTuple):
    id: str
    mishap: Mishap
    stage: Stage | None = None
    declined: bool = False  # the provider refuses its postage
    given_up: bool = False  # the operator aborts it, if new code holds it
    begins_on: Release = Release.OLD

    @property
    def workflow_id(self) -> str:
        return f"{self.mishap.workflow}:{self.id}"

    def item(self, part: str) -> str:
        return f"{self.id}+{part}"

    def owns(self, item: str) -> bool:
        return item.startswith(self.item(""))


def draw(seed: int) -> list[Job]:
    """Any four seeds in a row have every mishap."""
    dice, jobs = random.Random(f"jobs:{seed}"), list[Job]()

    def add(mishap: Mishap, stage: Stage | None, begins_on: Release = Release.OLD) -> None:
        declined, given_up = dice.random() < 0.25, dice.random() < 0.15
        given_up = given_up and mishap in (*HARMFUL, Mishap.BUG)
        jobs.append(Job(f"job-{len(jobs)}", mishap, stage, declined, given_up, begins_on))

    harmless = HARMLESS[seed % len(HARMLESS)]
    for stage in Stage:
        add(harmless, stage)
        add(HARMFUL[seed % len(HARMFUL)], stage)
    add(harmless, dice.choice(list(Stage)), Release.NEW)
    for turn in range(2):
        mishap = OF_CODE[(2 * seed + turn) % len(OF_CODE)]
        add(mishap, None if mishap in (Mishap.STEP_FLAKY, Mishap.STEP_DOWN) else Stage.OPEN)
    add(CARELESS[seed % len(CARELESS)], None)
    return jobs


def remedy(seed: int) -> Release:
    """What replaces the new release."""
    return random.Random(f"remedy:{seed}").choice((Release.OLD, Release.MENDED))
