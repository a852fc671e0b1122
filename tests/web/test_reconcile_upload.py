"""Who may upload an export to the console, how much of it is read, and what is kept."""

import asyncio
import re
from urllib.parse import urlsplit

import pytest
from starlette.exceptions import HTTPException
from support import console as consoles
from support.books import Books
from support.exports import struck
from support.inbox import deciders, words
from support.waiting import until

import onceward as ow
from onceward._web.console import uploads
from onceward._web.console.reconcile_memory import Kept, Memory

console = consoles.console


async def upload(client, data=b"Order\n1\n", csrf=None, **more):
    fields = {"csrf": client.csrf if csrf is None else csrf}
    files = {"file": ("export.csv", data)}
    return await client.post("/reconcile", data=fields, files=files, follow_redirects=True, **more)


async def compare(client, page, **typed):
    tool = re.search(r'value="([^"]+\|charge)"', page.text)[1]
    return await client.submit(str(page.url), **{"tool": tool, "key": "Order", **typed})


async def test_only_its_operator_applies_it_and_only_from_the_console(app, console, ledger):
    books = Books()
    await struck(books, books.tool(app)("1"), "lose_reply")
    ada, bo = await console.client("ada"), await console.client("bo")
    viewer = await console.client("cy", "viewer")

    assert (await upload(await console.stranger())).url.path == "/console/sign-in"
    assert "A viewer cannot reconcile" in (await viewer.get("/reconcile")).text
    assert (await upload(viewer)).status_code == 403
    assert (await upload(ada, csrf=bo.csrf)).status_code == 403
    assert (await upload(ada, headers={"Sec-Fetch-Site": "cross-site"})).status_code == 403
    assert (await ada.submit("/reconcile")).status_code == 400
    assert "is no CSV, JSON or plain xlsx" in (await upload(ada, b"%PDF-1.7")).text
    assert "Your uploads" not in (await ada.get("/reconcile")).text

    file = await upload(ada)
    shown = str((await compare(ada, file)).url)
    for url in (str(file.url), shown):
        assert (await bo.get(url)).status_code == (await bo.submit(url)).status_code == 410
        assert (await viewer.submit(url)).status_code == 403
        assert (await ada.submit(url, csrf="")).status_code == 403
    assert not deciders(ledger, "decided")

    later = await console.client("ada")
    for reply in await asyncio.gather(ada.submit(shown), later.submit(shown)):
        assert "Recorded for ada: 1 effect." in reply.text
    assert deciders(ledger, "decided") == ["ada"]


async def test_the_rare_options_work_and_errors_name_their_fields(app, console):
    books = Books()

    @app.tool(wait=0)
    async def charge(order: str, email: str) -> dict:
        return {"id": books.charge(order)}

    for tenant in ("east", "west"):
        with ow.tenant(tenant):
            await struck(books, charge("1", "a@example.com"), "lose_reply")
    ada = await console.client()
    file = await upload(ada, b"Order,To,Receipt\n1,a@example.com,01\n")
    typed = {"parts": "To", "argument": "order\r\nemail\r\n", "fields": "id=Receipt\r\nto=To"}

    for change, told in [
        ({"argument": "order"}, "NAME under “Arguments” for each"),
        ({"result": "To"}, "“Result column” or “Fields of the result”"),
        ({"key": " "}, "“Key column” must be given"),
        ({}, "NAME under “Tenant”, or with * under “Tenant”"),
    ]:
        assert told in words((await compare(ada, file, **typed | change)).text)

    shown = words((await compare(ada, file, **typed, tenant="west")).text)
    assert "Apply to 1 effect" in shown and "of west" in shown
    assert '{"id": "01", "to": "a@example.com"}' in shown


@pytest.mark.parametrize("chunked", [False, True])
async def test_too_much_is_refused_before_it_has_all_been_sent(console, chunked):
    ada, address = await console.client(), urlsplit(console.origin)
    size = uploads.LARGEST + uploads.FRAMING + 1
    head = (
        f"POST /console/reconcile HTTP/1.1\r\nHost: {address.netloc}\r\n"
        f"Cookie: {'='.join(*ada.cookies.items())}\r\n"
        "Content-Type: multipart/form-data; boundary=b\r\n"
    )
    reader, writer = await asyncio.open_connection(address.hostname, address.port)

    if chunked:
        part = '--b\r\nContent-Disposition: form-data; name="file"; filename="a.csv"\r\n\r\n'
        head += f"Transfer-Encoding: chunked\r\n\r\n{2 * size:x}\r\n{part.ljust(size, 'x')}"
    else:
        head += f"Content-Length: {size}\r\n\r\n"
    writer.write(head.encode())

    assert b" 413 " in await reader.readline()
    writer.close()


async def test_what_is_kept_is_bounded_in_size_and_in_time():
    memory = Memory(lifetime=0.05, most_bytes=10)
    first, second, third = (Kept(owner="ada", size=4) for _ in range(3))

    for item in (first, second, first, third):
        memory.keep(item)
    with pytest.raises(ow.Invalid, match="than the console can keep"):
        memory.keep(Kept(owner="ada", size=6))

    assert list(memory.of("ada", Kept).values()) == [first, third]
    await until(lambda: not memory.of("ada", Kept))
    with pytest.raises(HTTPException, match="no longer kept"):
        memory.find("ada", Kept, first.id)


async def test_the_form_gives_back_columns_and_text_as_they_are(app, console):
    await Books().tool(app)("1")
    client, column = await console.client(), "Order\N{NO-BREAK SPACE}no"
    file = await upload(client, f"{column},Paid\n1,yes\n".encode())
    assert f'<option value="{column}">' in file.text

    again = await compare(client, file, key=column, result="none", where=f"{column}=1")
    assert f'name="key" value="{column}"' in again.text and f"{column}=1</textarea>" in again.text
