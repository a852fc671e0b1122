"""Asks the person at the client what only a person can say. No model sees the question."""

from collections.abc import Mapping

from ...._core.effect.state import BARE, Effect
from ...._core.errors import Conflict, Error, Held
from ...._core.records.identity import canonical, shorten
from ...._core.safety import secrets
from ...._runtime.session.gateway import GatewaySession, MayBeOne
from ..ports import Ask

# The first is what a client that fills a form in by itself is likeliest to give.
UNSURE = "I do not know"
HAPPENED, SEND, DROP = "It happened", "It did not happen: send it", "It did not happen: drop it"
SAME, DIFFERENT = "It is the same server and account", "It is another server or account"


class Person:
    def __init__(self, session: GatewaySession, ask: Ask, client: str) -> None:
        self._session = session
        self._ask = ask
        self._name = shorten(f"the person at {client}", 190)

    async def settles(self, error: Error, effect: Effect) -> bool:
        """Whether they have said something that may end the hold on `effect`."""
        try:
            if isinstance(error, MayBeOne):
                return await self._compare(error, effect)
            return await self._resolve(effect)
        except (Conflict, Held):  # somebody else, or a late reply, was quicker
            return True

    async def _resolve(self, effect: Effect) -> bool:
        # While its request is still at the server, nobody can know that it will not happen.
        if effect.state != "unknown" or effect.partial or any(not a.ended for a in effect.doubts):
            return False
        alone = all(member.startswith(BARE) for member in effect.members)
        why = shorten(canonical(effect.attempts[-1].note), 300)
        answer = await self._choice(
            f"Onceward holds {_named(effect)}, since it may or may not have happened: {why}. Look "
            "at the service before you answer, since a wrong answer can make it happen twice. "
            "Did it happen?",
            [HAPPENED, SEND, *[DROP] * alone],
        )
        if answer:
            said = {"happened": answer == HAPPENED, "drop": answer == DROP}
            await self._session.resolve(effect, self._name, **said)
        return answer is not None

    async def _compare(self, error: MayBeOne, effect: Effect) -> bool:
        answer = await self._choice(
            f"This call repeats {_named(effect)}. That went to a server with another command, "
            f"token, folder or environment ({error.servers[0]}) than this one has "
            f"({error.servers[1]}). Is it the same?",
            [SAME, DIFFERENT],
        )
        if answer:
            await self._session.compare(error, self._name, same=answer == SAME)
        return answer is not None

    async def _choice(self, question: str, choices: list[str]) -> str | None:
        field = {"type": "string", "title": "Your answer", "enum": [UNSURE, *choices]}
        form = {"type": "object", "properties": {"answer": field}, "required": ["answer"]}
        given = await self._ask(question, form)
        answer = given.get("answer") if isinstance(given, Mapping) else None
        return answer if answer in choices else None


def _named(effect: Effect) -> str:
    """Its arguments are a model's text, so they stay inside JSON's quotes."""
    args = shorten(canonical(secrets.args_of(effect)), 500)
    return f"{effect.contract.tool.partition('@')[0]} with {args} (effect {effect.id})"
