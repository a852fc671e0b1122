"""`onceward.testing` on workflows that ask."""

import pytest
from support.trials import DAY, app, provider, run

import onceward as ow

__all__ = ["app", "provider", "run"]  # fixtures


@pytest.fixture
def order(app, provider):
    @app.tool(dedupes_for=DAY)
    async def ship(text: str) -> None:
        provider.once(text)

    @app.workflow(key="n")
    async def order(n: int, timeout: float | None) -> str:
        try:
            verdict = await app.ask("credit", {"order": n}, timeout=timeout)
        except TimeoutError:
            verdict = "no word"
        await ship(verdict)
        return verdict

    return order


def test_the_replier_answers_once_in_each_trial(order, run):
    asked = []

    async def replier(destination, payload):
        asked.append((destination, payload))
        return "good"

    def check(trial):
        assert (trial.result, asked) == ("good", [("credit", {"order": 7})])
        asked.clear()

    assert len(run(lambda: order(7, DAY), check, replier=replier)) > 1


def test_with_no_replier_an_ask_times_out_or_stays_waiting(order, run):
    run(lambda: order(7, 3 * DAY), lambda trial: trial.result == "no word", only="clean")
    run(lambda: order(7, None), lambda trial: trial.state == "waiting", only="clean")
    with pytest.raises(ow.Invalid, match="replier must be"):
        run(lambda: order(7, None), print, replier=lambda: 1)
