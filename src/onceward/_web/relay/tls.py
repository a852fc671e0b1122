"""Whom a relay trusts, and how it proves who it is."""

import ssl
from pathlib import Path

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


def _no_password() -> str:
    raise Misconfigured("The TLS key is encrypted. Give one that needs no password.")
