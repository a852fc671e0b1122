"""An app and a provider for the tests of `onceward.testing`."""

import pytest

import onceward as ow

DAY = 24 * 3600
FAULTS = ("request_lost", "reply_lost", "crash_before", "crash_after")


class Provider:
    def __init__(self):
        self.effects = []
        self.requests = []
        self.ids = {}

    def clear(self):
        self.__init__()

    def do(self, what, id=None, dedupe=False):
        self.requests.append(what)
        if not (dedupe and id in self.ids):
            self.effects.append(what)
            self.ids[id] = what
        return what

    def once(self, what):
        return self.do(what, ow.current().effect_id, dedupe=True)


@pytest.fixture
def app():
    return ow.App("shop")


@pytest.fixture
def provider():
    return Provider()


@pytest.fixture
def run(onceward_rig, app, provider):
    def run(scenario, check, **options):
        return onceward_rig.run(app, scenario, check, reset=provider.clear, **options)

    return run


@pytest.fixture
def charge(app, provider):
    @app.tool(key="order", dedupes_for=DAY)
    async def charge(order: str) -> str:
        return provider.once("charge")

    @charge.undo(dedupes_for=DAY)
    async def refund(result: str) -> None:
        provider.once("refund")

    return charge


@pytest.fixture
def ends(provider):
    """Makes a check of the state and of the provider's effects."""

    def ends(state, *effects):
        def check(trial):
            assert provider.effects == list(effects), provider.effects
            assert trial.state == state

        return check

    return ends


def fails_in(trial, match=""):
    return pytest.raises(AssertionError, match=f"(?s){match}.*only='{trial}'")
