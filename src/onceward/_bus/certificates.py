"""The certificate that a site shows to one other, which trusts no other for it.

It derives from a secret, so each of the site's servers makes the same one and none is stored.
"""

from datetime import UTC, datetime
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.x509.oid import NameOID

from .._core.errors import Invalid


class Identity(NamedTuple):
    name: str  # that a client asks for in its handshake
    certificate: str
    key: Ed25519PrivateKey


def identity(seed: bytes) -> Identity:
    """It never expires: the end of its pair is what ends it."""
    key = Ed25519PrivateKey.from_private_bytes(seed)
    name = f"{key.public_key().public_bytes_raw().hex()[:32]}.onceward.invalid"
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    span = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), 1, *span)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(key, None)
    )
    return Identity(name, certificate.public_bytes(serialization.Encoding.PEM).decode(), key)


def name_in(certificate: str) -> str:
    """Of one that another site has sent."""
    try:
        (only,) = x509.load_pem_x509_certificates(certificate.encode())
        names = only.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        (name,) = names.get_values_for_type(x509.DNSName)
    except (ValueError, x509.ExtensionNotFound, x509.DuplicateExtension, x509.InvalidVersion):
        raise Invalid("Its certificate is not that of a site.") from None
    return name
