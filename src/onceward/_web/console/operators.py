"""Who may sign in. The file is outside the database, so writing to that makes nobody an operator.

A password is generated, with 144 random bits, so a plain hash of it cannot be searched.
"""

import hashlib
import hmac
import re
import secrets
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from ..._app.exports import ALL_TENANTS
from ..._app.tenants import LONGEST
from ..._core.errors import Invalid, Misconfigured
from ..._core.messaging.producer import REMOTE, WEBHOOK
from ..._core.records.identity import canonical, digest, is_name, normal_text, shorten
from ..._files import LARGEST, durable, private
from ..._ops.boundary import Limits

Role = Literal["viewer", "operator"]
NAME = r"^[A-Za-z0-9][A-Za-z0-9_.@+-]{0,99}$"


def _app(text: str) -> str:
    """A remote producer, or a source of webhooks, stands where an app would."""
    name = text.strip()
    bare = name.removeprefix(REMOTE if name.startswith(REMOTE) else WEBHOOK)
    if not all(map(is_name, bare.split("@", 1))):
        raise ValueError(f"{shorten(text)!r} names no app, remote:PRODUCER or webhook:SOURCE")
    return name


def _tenant(text: str) -> str:
    name = normal_text(text)
    if not (name.strip() and name.isprintable()) or len(name) > LONGEST or name == ALL_TENANTS:
        raise ValueError(f"{shorten(text)!r} names no one tenant")
    return name


class Operator(BaseModel, frozen=True, extra="forbid"):
    name: Annotated[str, Field(pattern=NAME)]
    role: Role
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$", repr=False)]
    apps: tuple[Annotated[str, AfterValidator(_app)], ...] = ()
    tenants: tuple[Annotated[str, AfterValidator(_tenant)], ...] = ()

    @property
    def limits(self) -> Limits:
        return Limits(self.apps, self.tenants)

    @property
    def owner(self) -> str:
        """Names what the server keeps for them, which they lose with a change of limits."""
        return digest(self.name, canonical([[*self.apps], [*self.tenants]]))

    @property
    def may_act(self) -> bool:
        return self.role == "operator"


class _File(BaseModel, extra="forbid"):
    format: Literal[1]
    operators: Annotated[list[Operator], Field(fail_fast=True)]


def load(path: Path) -> dict[str, Operator]:
    """By name in lower case, since two names that differ in case alone would read as one."""
    with _using(path, "read"):
        try:
            with path.open("rb") as file:
                content = file.read(LARGEST + 1)
            is_open = private.others_can_write(path, path.stat())
        except FileNotFoundError:
            return {}
    if len(content) > LARGEST:
        raise _malformed(path, f"it is larger than the limit of {LARGEST:,} bytes")
    if is_open:
        raise Misconfigured(
            f"Other users can write the operator file. Run `chmod 600 {shlex.quote(str(path))}`."
        )
    try:
        listed = _File.model_validate_json(content.removeprefix(b"\xef\xbb\xbf")).operators
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "its text"
        raise _malformed(path, f"{place}: {first['msg']}") from None
    found = {operator.name.lower(): operator for operator in listed}
    if len(found) != len(listed):
        raise _malformed(path, "a name appears twice")
    return found


def identify(path: Path, name: str, password: str) -> Operator | None:
    operator = load(path).get(name.strip().lower())
    matches = hmac.compare_digest(_hash(password.strip()), operator.sha256 if operator else "")
    return operator if matches else None


def add(path: Path, name: str, role: Role | None, limits: Limits | None = None) -> str | None:
    """Returns the new password, or None if the name was there. That keeps what is given as None."""
    if not re.fullmatch(NAME, name):
        raise Invalid(
            f"{shorten(name)!r} cannot name an operator. Use up to 100 of A-Z, a-z, 0-9 and "
            "_.@+-, starting with a letter or a digit."
        )
    changes = ({} if limits is None else _checked(limits)._asdict()) | (
        {"role": role} if role else {}
    )
    with _changing(path) as operators:
        if (known := operators.get(name.lower())) is None:
            password = secrets.token_hex(18)
            new = Operator(name=name, role="operator", sha256=_hash(password))
            operators[name.lower()] = new.model_copy(update=changes)
            return password
        if (changed := known.model_copy(update=changes)) == known:
            raise Invalid(
                f"{known.name} has the role {known.role}{' and those limits' * bool(limits)} "
                f"already. For a new password, run `onceward operators remove {known.name}` first."
            )
        operators[name.lower()] = changed
        return None


def _checked(limits: Limits) -> Limits:
    try:
        apps, tenants = {*map(_app, limits.apps)}, {*map(_tenant, limits.tenants)}
    except ValueError as error:
        raise Invalid(f"{error}. Give the option once for each name.") from None
    return Limits(tuple(sorted(apps)), tuple(sorted(tenants)))


def remove(path: Path, name: str) -> None:
    with _changing(path) as operators:
        if not operators.pop(name.lower(), None):
            raise Invalid(f"There is nobody named {shorten(name)!r} in {path}.")


def _hash(password: str) -> str:
    return hashlib.sha256(password.encode(errors="replace")).hexdigest()


def _malformed(path: Path, fault: str) -> Misconfigured:
    return Misconfigured(
        f"The operator file {path} is malformed ({fault}). Restore it, or remove it and run "
        "`onceward operators add` again."
    )


@contextmanager
def _changing(path: Path) -> Iterator[dict[str, Operator]]:
    with _using(path, "write"):
        real = path.resolve()
        real.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with durable.locked(real.parent):
            yield (operators := load(real))
            # So a server that knows no limits refuses only a file that has some.
            listed = _File(format=1, operators=list(operators.values()))
            text = listed.model_dump_json(indent=2, exclude_defaults=True)
            with durable.writing(real, private=True) as file:
                file.write(f"{text}\n".encode())


@contextmanager
def _using(path: Path, verb: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Misconfigured(
            f"Cannot {verb} the operator file {path}: {error.strerror}. Run as its owner, or set "
            "ONCEWARD_OPERATOR_FILE."
        ) from error
