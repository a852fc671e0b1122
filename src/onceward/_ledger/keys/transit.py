"""The transit engine of Vault or OpenBao. Its requests block, so they run on threads of its own.

Each raises `Unavailable` if the vault is away or sealed, and `Misconfigured` if it refuses.
"""

import asyncio
import base64
import contextlib
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NamedTuple

from ..._core.errors import Misconfigured, Unavailable
from ..._core.records.identity import shorten
from ..._extras import install_command
from ..._settings import Vault

if TYPE_CHECKING:
    import hvac

THREADS = 4
TIMEOUT = 5
MAC_BYTES = 32

_MALFORMED = (AttributeError, LookupError, RecursionError, TypeError, ValueError)

_Job = tuple[Callable[["hvac.Client"], Any], Future[Any]]


class Mac(NamedTuple):
    version: int
    mac: bytes


class Verdict(NamedTuple):
    """`error` says why the vault has not compared the two at all."""

    valid: bool
    error: str

    @property
    def too_old(self) -> bool:
        return "too old" in self.error

    @property
    def too_new(self) -> bool:
        return "too new" in self.error


class Transit:
    def __init__(self, vault: Vault) -> None:
        self.vault = vault
        self._jobs: queue.SimpleQueue[_Job | None] | None = None

    def close(self) -> None:
        jobs, self._jobs = self._jobs, None
        if jobs:
            for _ in range(THREADS):
                jobs.put(None)

    async def macs(self, key: str, texts: Sequence[bytes], version: int = 0) -> list[Mac]:
        """Version 0 stands for the newest."""
        items = [{"input": _encode(text)} for text in texts]
        macs = []
        for result in await self._batch(f"hmac/{key}", items, key_version=version):
            if error := result.get("error"):
                raise Unavailable(f"The vault made no seal with {key}: {_words(error)}.")
            with self._understanding():
                _, made_with, mac = result["hmac"].split(":")
                macs.append(Mac(int(made_with.removeprefix("v")), _decode(mac)))
        return macs

    async def verify(self, key: str, sealed: Sequence[tuple[bytes, Mac]]) -> list[Verdict]:
        items = [
            {"input": _encode(text), "hmac": f"vault:v{version}:{_encode(mac)}"}
            for text, (version, mac) in sealed
        ]
        return [
            Verdict(result.get("valid") is True, _words(result.get("error") or ""))
            for result in await self._batch(f"verify/{key}", items)
        ]

    async def newest(self, key: str) -> int | None:
        """None if there is no such key."""
        reply = await self._ask("get", f"keys/{key}", may_lack=True)
        with self._understanding():
            return None if reply is None else int(reply["data"]["latest_version"])

    async def create(self, key: str, exportable: bool) -> None:
        """The vault leaves a key that exists as it is, and does not say so."""
        body = {"type": "hmac", "key_size": MAC_BYTES, "exportable": exportable}
        await self._ask("post", f"keys/{key}", body)

    async def rotate(self, key: str) -> None:
        await self._ask("post", f"keys/{key}/rotate")

    async def export(self, key: str, version: int) -> bytes:
        reply = await self._ask("get", f"export/hmac-key/{key}/{version}")
        with self._understanding():
            return _decode(reply["data"]["keys"][str(version)])

    async def _batch(self, path: str, items: list[dict[str, str]], **more: int) -> list[Any]:
        reply = await self._ask("post", path, {"batch_input": items, **more})
        with self._understanding():
            results = reply["data"]["batch_results"]
            return [dict(result) for result, _ in zip(results, items, strict=True)]

    @contextlib.contextmanager
    def _understanding(self) -> Iterator[None]:
        try:
            yield
        except _MALFORMED:
            address = self.vault.address
            raise Unavailable(f"What answers at {address} is no vault's transit engine.") from None

    async def _ask(self, method: str, path: str, body: Any = None, may_lack: bool = False) -> Any:
        if self._jobs is None:
            self._jobs = self._start()
        path = f"{self.vault.mount}/{path}"
        done: Future[Any] = Future()
        self._jobs.put((lambda client: self._send(client, method, path, body, may_lack), done))
        return await asyncio.wrap_future(done)

    def _start(self) -> "queue.SimpleQueue[_Job | None]":
        # An executor would refuse work once the interpreter exits, when outcomes are still written.
        jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        for client in [_client(self.vault) for _ in range(THREADS)]:
            name = "onceward-vault"
            threading.Thread(target=_work, args=(client, jobs), name=name, daemon=True).start()
        return jobs

    def _send(
        self, client: "hvac.Client", method: str, path: str, body: Any, may_lack: bool
    ) -> Any:
        vault = f"The vault at {self.vault.address}"
        try:
            reply = client.adapter.request(method, f"/v1/{path}", raise_exception=False, json=body)
        except (OSError, ValueError) as error:
            raise Unavailable(f"{vault} is unreachable: {_words(_root(error))}.") from None
        if (status := reply.status_code) < 300:
            with self._understanding():
                return {} if status == 204 else {**reply.json()}
        if status < 400:
            raise Unavailable(
                f"{vault} redirects, and the token is sent nowhere else. If that lasts, point "
                "VAULT_ADDR at the active node, or at one that forwards requests."
            )
        errors = ""
        with contextlib.suppress(*_MALFORMED):
            errors = _words("; ".join(reply.json()["errors"]))
        if status == 404 and may_lack and not errors:
            return None
        told = f"{errors or 'no reason given'} (status {status} for {path})"
        if "JSON string value exceeds" in errors:
            raise Unavailable(f"{vault} needs a higher max_json_string_value_length: {told}.")
        if status in (401, 403):
            raise Misconfigured(f"{vault} refuses VAULT_TOKEN: {told}. Check it and its policy.")
        if status in (400, 404, 405):
            raise Misconfigured(f"{vault} refuses the request: {told}.")
        raise Unavailable(f"{vault} does not serve just now: {told}.")


def _client(vault: Vault) -> "hvac.Client":
    try:
        import hvac
    except ImportError:
        raise Misconfigured(
            f"ONCEWARD_VAULT_KEY is set, which needs the extra `vault`: {install_command('vault')}"
        ) from None
    # Everything is given, since hvac has defaults of its own, such as the token in ~/.vault-token.
    pair = str(vault.certificate), str(vault.certificate_key or vault.certificate)
    certificate: Any = pair if vault.certificate else ()
    client = hvac.Client(
        url=vault.address,
        token=vault.token,
        namespace=vault.namespace,
        cert=certificate,
        verify=str(vault.authority) if vault.authority else True,
        timeout=TIMEOUT,
        allow_redirects=False,
        adapter=hvac.adapters.RawAdapter,
    )
    # In plain HTTP, a proxy from the environment would see the token and be believed.
    client.adapter.session.trust_env = vault.address.startswith("https:")
    return client


def _work(client: "hvac.Client", jobs: "queue.SimpleQueue[_Job | None]") -> None:
    while job := jobs.get():
        request, done = job
        if done.set_running_or_notify_cancel():
            try:
                done.set_result(request(client))
            except Exception as error:
                done.set_exception(error)
    client.adapter.close()


def _root(error: BaseException) -> BaseException:
    """The layers around it name objects by their addresses, so that no two would read alike."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return error


def _words(said: object) -> str:
    return shorten(" ".join(str(said).split())).removesuffix(".")


def _encode(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _decode(text: str) -> bytes:
    if len(data := base64.b64decode(text, validate=True)) != MAC_BYTES:
        raise ValueError("neither a key nor an HMAC of SHA-256")
    return data
