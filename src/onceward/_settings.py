"""The environment variables that Onceward reads. An empty one counts as unset."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

import platformdirs

from ._core.errors import Misconfigured

_PART = r"\w(?:[\w.-]*\w)?"
_TRANSIT_KEY = re.compile(rf"({_PART}(?:/{_PART})*)/({_PART})", re.ASCII)
_ADDRESS = re.compile(r"https?://[^\s/@?#]+(?:/[^\s@?#]*)?")
_DATABASE = re.compile(r"\Apostgres(?:ql)?(?:\+\w+)?://|(?:\A|\s)(?:host|dbname|service)\s*=")
_HEADER = re.compile(r"[!-~]*")
_PASTED = re.compile(
    r"""
    \A[\s'"]*\{ | "\s*: | \S\s*\n\s*\S | -----BEGIN     # JSON or a part of it, many lines, or PEM
    | \A[^/]*[0-9a-fA-F]{64}[\s'",]*\Z                 # a bare key
    | \A[\s'"]*(?:eyJ|ewo|LS0t)[\w+/=-]{40,}[\s'"]*\Z  # JSON or PEM in base64
    | \A[\s'"]*[\w+/-]{42,}==?[\s'"]*\Z                # a bare key in base64
    | \A[\s'"]*hv[sbr]\.[\w-]{20,}[\s'"]*\Z            # a vault's token
    | ://[^/]*:[^/]*@                                  # a URL with a password
    """,
    re.VERBOSE | re.ASCII,
)


@dataclass(frozen=True, slots=True)
class Vault:
    address: str
    mount: str
    key: str
    token: str = field(repr=False)
    namespace: str
    authority: Path | None
    certificate: Path | None
    certificate_key: Path | None

    def __str__(self) -> str:
        return f"the key {self.mount}/{self.key} of the vault at {self.address}"


@dataclass(frozen=True, slots=True)
class KeyVariable:
    """What ONCEWARD_KEY holds. Only its name is ever shown."""

    text: str = field(repr=False)

    def __str__(self) -> str:
        return "ONCEWARD_KEY"


KeySource = Path | KeyVariable


def for_other_programs() -> dict[str, str]:
    """This process's environment, without where the ledger and its key are."""
    return {name: text for name, text in os.environ.items() if not name.startswith("ONCEWARD_")}


def home() -> Path:
    """Where the embedded database, the default key file and the default witness live."""
    return _path("ONCEWARD_HOME") or platformdirs.user_data_path("onceward").absolute()


def workspaces() -> Path:
    return home() / "workspaces"


def key_path() -> Path:
    return _path("ONCEWARD_KEY_FILE") or home() / "keys.json"


def key_source() -> KeySource:
    if not _text("ONCEWARD_KEY"):
        return key_path()
    if _text("ONCEWARD_KEY_FILE"):
        raise Misconfigured(
            "Both ONCEWARD_KEY and ONCEWARD_KEY_FILE are set. Unset the one that is not this "
            "ledger's key."
        )
    return KeyVariable(_text("ONCEWARD_KEY"))


def operator_path() -> Path:
    return _path("ONCEWARD_OPERATOR_FILE") or home() / "operators.json"


def database_url() -> str | None:
    return _text("ONCEWARD_DATABASE_URL") or None


def site_url() -> str | None:
    return _text("ONCEWARD_URL") or None


def credential_path() -> Path | None:
    return _path("ONCEWARD_CREDENTIAL")


def witness() -> Path | str | None:
    """A folder, or the URL of a database."""
    if _DATABASE.search(_text("ONCEWARD_WITNESS")):
        return _text("ONCEWARD_WITNESS")
    if "://" in _text("ONCEWARD_WITNESS") or is_pasted(_text("ONCEWARD_WITNESS")):
        raise Misconfigured(
            "ONCEWARD_WITNESS must be the path of a folder, or a URL that starts with "
            "postgresql://, with no quotes around it."
        )
    return _expanded(_text("ONCEWARD_WITNESS"))


def vault() -> Vault | None:
    """None unless ONCEWARD_VAULT_KEY is set, whatever the vault's own variables say."""
    if not (named := _text("ONCEWARD_VAULT_KEY")):
        return None
    if not (key := _TRANSIT_KEY.fullmatch(named)):
        raise Misconfigured(
            "ONCEWARD_VAULT_KEY must name a transit mount and a key, as in transit/onceward."
        )
    if not _ADDRESS.fullmatch(address := _text("VAULT_ADDR")):
        raise Misconfigured(
            "ONCEWARD_VAULT_KEY is set, so VAULT_ADDR must give the vault as https://HOST:PORT, "
            "with no user or password. There is no default."
        )
    return Vault(
        address.rstrip("/"),
        key[1],
        key[2],
        _header("VAULT_TOKEN"),
        _header("VAULT_NAMESPACE"),
        _existing("VAULT_CACERT") or _existing("VAULT_CAPATH"),
        _existing("VAULT_CLIENT_CERT"),
        _existing("VAULT_CLIENT_KEY"),
    )


def is_pasted(value: str) -> bool:
    """Whether what should be the path of a secret looks like the secret itself.

    Errors and reports quote paths, and `keys new` would make a file of that name.
    """
    return _PASTED.search(value) is not None


def pasted(setting: str) -> Misconfigured:
    """The error for such a value. It is not given the value, so that it cannot show it."""
    return Misconfigured(
        f"{setting} takes a path, and holds what looks like a secret itself, which is not shown "
        "here. Save the secret in a file that only its owner can read, and give that file's path."
    )


def _text(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _header(variable: str) -> str:
    # The HTTP library's own complaint would quote the value.
    if not _HEADER.fullmatch(value := _text(variable)):
        raise Misconfigured(f"{variable} holds a space, a line break or a character beyond ASCII.")
    return value


def _existing(variable: str) -> Path | None:
    _require_path(variable)
    if (path := _expanded(_text(variable))) and not os.access(path, os.R_OK):
        raise Misconfigured(f"{variable} names {path}, which is missing or cannot be read.")
    return path


def _path(variable: str) -> Path | None:
    _require_path(variable)
    return _expanded(os.environ.get(variable))


def _require_path(variable: str) -> None:
    if is_pasted(_text(variable)):  # in no local, since error reporters show those
        raise pasted(variable)


def _expanded(value: str | None) -> Path | None:
    # Unit files and .env files pass "~" on as it is.
    return Path(os.path.expanduser(value)).absolute() if value else None
