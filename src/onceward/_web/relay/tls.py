"""Whom a relay trusts, and how it proves who it is."""

import secrets
import ssl
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives import serialization

from ..._bus import certificates
from ..._core.errors import Invalid, Misconfigured


def context(
    url: str, ca: Path | None, cert: Path | None, key: Path | None
) -> ssl.SSLContext | None:
    """None stands for the usual authorities and no certificate. A `ca` takes their place."""
    if key and not cert:
        raise Invalid("--tls-key needs --tls-cert.")
    if not (ca or cert):
        return None
    if not url.strip().lower().startswith("https://"):
        raise Invalid("--tls-ca and --tls-cert need a URL that starts with https://.")
    files = f"the CA {ca}"
    try:
        made = ssl.create_default_context(cafile=ca)
        if cert:
            files = f"the certificate {cert} with the key {key or cert}"
            made.load_cert_chain(cert, key, _no_password)
    except OSError as error:
        raise Misconfigured(f"TLS cannot use {files}: {error.strerror}.") from None
    return made


class _Pinned(ssl.SSLContext):
    """Asks for the name in its one certificate, at whatever address that site is."""

    name = ""

    def wrap_bio(
        self,
        incoming: ssl.MemoryBIO,
        outgoing: ssl.MemoryBIO,
        server_side: bool = False,
        server_hostname: str | bytes | None = None,
        session: ssl.SSLSession | None = None,
    ) -> ssl.SSLObject:
        return super().wrap_bio(incoming, outgoing, server_side, self.name, session)


def pinned(certificate: str) -> ssl.SSLContext:
    """Trusts a paired site's certificate, and no authority."""
    made = _Pinned(ssl.PROTOCOL_TLS_CLIENT)
    made.name, made.minimum_version = certificates.name_in(certificate), ssl.TLSVersion.TLSv1_3
    made.load_verify_locations(cadata=certificate)
    return made


def showing(identity: certificates.Identity) -> ssl.SSLContext:
    """The key has to pass through a file, so it has a password that is never written."""
    password, made = secrets.token_hex().encode(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    key = identity.key.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(password),
    )
    with tempfile.NamedTemporaryFile(prefix="onceward-") as file:
        file.write(key + identity.certificate.encode())
        file.flush()
        made.load_cert_chain(file.name, password=password)
    return made


def choosing(contexts: Mapping[str, ssl.SSLContext]) -> ssl.SSLContext:
    """Shows each site the certificate that it asks for, and anybody else none."""

    def choose(connection: Any, name: str | None, _: object) -> int | None:
        if (chosen := contexts.get(name or "")) is None:
            return ssl.ALERT_DESCRIPTION_UNRECOGNIZED_NAME
        connection.context = chosen
        return None

    made = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    made.sni_callback, made.minimum_version = choose, ssl.TLSVersion.TLSv1_3
    return made


def _no_password() -> str:
    raise Misconfigured("The TLS key is encrypted. Give one that needs no password.")
