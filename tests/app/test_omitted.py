"""A value that is never stored stays out of the ledger and the logs, also if an error quotes it."""

import base64
import traceback
from types import SimpleNamespace

import httpx
import pytest
from support.shop import Provider, tool

import onceward as ow
from onceward._core.safety.secrets import Secrets

TOKEN = "tok_5f1c9a77e2b04d63"


@pytest.mark.parametrize("kind", ["effect", "refusal", "read", "step", "caught step", "bug"])
@pytest.mark.parametrize("given", [TOKEN, {"Authorization": TOKEN}, SimpleNamespace(api_key=TOKEN)])
async def test_an_error_that_quotes_an_omitted_value_is_masked(app, ledger, caplog, kind, given):
    charge = tool(app, "charge", Provider())

    async def notify(order: str, access) -> None:
        if kind in ("refusal", "bug"):
            raise (ow.Refused if kind == "refusal" else KeyError)(f"no such key: {TOKEN}")
        request = httpx.Request("POST", "http://127.0.0.1/send", params={"key": TOKEN})
        httpx.Response(403, request=request).raise_for_status()

    if kind in ("effect", "refusal", "read"):
        notify = app.tool(omit="access", read_only=kind == "read")(notify)
    else:
        notify = app.step(omit="access")(notify)

    @app.workflow(key="order")
    async def book(order: str):
        await charge(order)
        try:
            await notify(order, given)
        except httpx.HTTPError as error:
            if kind == "caught step":
                raise ValueError(f"it failed: {error}") from error
            raise

    with pytest.raises(ow.Error) as error:
        await book("7")

    stored = str(ledger.sql("SELECT log::text, payload FROM onceward.log"))
    told = "".join(traceback.format_exception(error.value))
    assert "[secret]" in stored
    assert TOKEN not in stored + told + caplog.text + repr(await app.holds())


@pytest.mark.parametrize("user", ["a", "an", "ann"])
def test_a_secret_is_found_in_a_basic_header(user):
    header = base64.b64encode(f"{user}:{TOKEN}".encode()).decode()
    assert len(Secrets([TOKEN]).text(header).replace("[secret]", "")) <= 12
