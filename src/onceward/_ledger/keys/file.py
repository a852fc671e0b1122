"""The key file: `{"format": 1, "keys": {"1": "<64 hex digits>", ...}}`.

The highest version seals, and the others still verify. Losing a version makes its seals
unverifiable for good, so no write here can replace or drop one.
"""

import json
import os
import re
import secrets
import shlex
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..._core import strict_json
from ..._core.errors import Misconfigured
from ..._files import LARGEST, durable, private
from ..._settings import KeySource, KeyVariable
from . import variable

_FORMAT = 1
_SECRET_BYTES = 32
_VERSION = re.compile(r"[1-9][0-9]{0,8}")
_SECRET = re.compile(r"[0-9a-fA-F]{64}")
_FIXES = {
    "read": "Run as its owner. If it is a mounted secret, let this user or its group read it.",
    "create": "Point ONCEWARD_KEY_FILE at a folder that this user can write. For a secret manager, "
    "run `onceward keys new --print`.",
    "rotate": "Run as its owner. If it is a mounted secret, store what "
    "`onceward keys rotate --print` gives in its place.",
}


def load(source: KeySource) -> dict[int, bytes]:
    """The secrets by version."""
    if isinstance(source, KeyVariable):
        return _parse(source, variable.contents(source.text))
    with _using(source, "read"):
        return _read(source)  # by its links, since what they led to goes when a mount is updated


def extended(keys: dict[int, bytes]) -> tuple[int, str]:
    """The next version, and one line that has it and `keys`, for a file or for ONCEWARD_KEY."""
    version = max(keys, default=0) + 1
    document = _document(keys | {version: secrets.token_bytes(_SECRET_BYTES)})
    return version, json.dumps(document, separators=(",", ":"))


def create(path: Path) -> None:
    """Write a new file with version 1. Of several racing callers, exactly one succeeds."""
    if not _create(path):
        raise Misconfigured(
            f"The key file {path} already exists, and replacing it would make its seals "
            "unverifiable. To add a key, run `onceward keys rotate`."
        )


def ensure(path: Path) -> None:
    """Create the file unless it exists."""
    _create(path)


def rotate(path: Path) -> int:
    """Add the next version and return it."""
    with _using(path, "rotate") as real:
        _read(real)  # A missing folder is reported as a missing key, before it is locked.
        with durable.locked(real.parent):
            keys = _read(real)
            version = max(keys) + 1
            keys[version] = secrets.token_bytes(_SECRET_BYTES)
            with durable.writing(real, private=True) as file:
                file.write(_text(keys).encode())
    return version


def _create(path: Path) -> bool:
    with _using(path, "create") as real:
        if real.exists():
            return False
        new_folders = [folder for folder in real.parents if not folder.exists()]
        real.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with durable.locked(real.parent):
            if real.exists():
                return False
            with durable.writing(real, private=True, replace=False) as file:
                file.write(_text({1: secrets.token_bytes(_SECRET_BYTES)}).encode())
            for folder in new_folders:
                durable.sync(folder.parent)
    return True


@contextmanager
def _using(path: Path, verb: str) -> Iterator[Path]:
    """Yield the file behind any symlinks, and give failures of the file system a fix."""
    real = Path(os.path.realpath(path))
    for project in _projects():
        if real.is_relative_to(project):
            raise Misconfigured(
                f"The key file {real} is inside the project's folder {project}, where it could be "
                "committed, or read by an agent. Keep it outside, and point ONCEWARD_KEY_FILE "
                "(or ONCEWARD_HOME) there."
            )
    try:
        yield real
    except OSError as error:
        fix = _FIXES[verb]
        raise Misconfigured(
            f"Cannot {verb} the key file {real}: {error.strerror}. {fix}"
        ) from error


def _projects() -> Iterator[Path]:
    """The nearest project around the working directory, and around the main script."""
    starts = []
    with suppress(FileNotFoundError):  # The working directory may have been removed.
        starts.append(Path.cwd())
        if script := getattr(sys.modules.get("__main__"), "__file__", None):
            starts.append(Path(os.path.realpath(script)).parent)
    # A repository of dotfiles does not make everything a user owns into a project.
    too_wide = {Path("/"), Path(os.path.realpath(os.path.expanduser("~")))}
    for start in starts:
        for folder in (start, *start.parents):
            if folder in too_wide:
                break
            if any(os.path.exists(folder / mark) for mark in (".git", "pyproject.toml")):
                yield folder
                break


def _read(path: Path) -> dict[int, bytes]:
    try:
        mode = (status := path.stat()).st_mode
    except FileNotFoundError:
        raise Misconfigured(
            f"There is no key file at {path}. For a new ledger, run `onceward keys new`. For an "
            "existing one, point ONCEWARD_KEY_FILE at the key file that sealed it, or put that "
            "file's contents in ONCEWARD_KEY."
        ) from None
    if not stat.S_ISREG(mode):
        raise Misconfigured(f"{path} is not a file. Point ONCEWARD_KEY_FILE at the key file.")
    if private.is_exposed(path, status):
        raise Misconfigured(
            f"Other users can read or write the key file {path} (mode {stat.S_IMODE(mode):04o}). "
            f"Run `chmod 600 {shlex.quote(str(path))}`."
        )
    with path.open("rb") as file:
        return _parse(path, file.read(LARGEST + 1))


def _parse(source: KeySource, content: bytes | None) -> dict[int, bytes]:
    def malformed(fault: str) -> Misconfigured:
        if isinstance(source, KeyVariable):
            return Misconfigured(
                f"{source} is malformed: {fault}. Give it all that the key file holds, on one line "
                "or in base64. For a new ledger, `onceward keys new --print` makes that. A path "
                "belongs in ONCEWARD_KEY_FILE."
            )
        return Misconfigured(
            f"The key file {source} is malformed: {fault}. Restore it from a backup. Only if it "
            "has sealed nothing, remove it and run `onceward keys new`."
        )

    if content is None:
        raise malformed("it is neither a key file's contents nor 64 hexadecimal digits")
    if len(content) > LARGEST:
        raise malformed(f"it is larger than the limit of {LARGEST:,} bytes")
    document, why = None, "it is not a JSON object"
    # The parser's errors carry the text, so they must not become the context of ours.
    try:
        document = strict_json.loads(content)
    except strict_json.RepeatedName:
        why = "a name appears twice"
    except (ValueError, RecursionError):
        pass
    if not isinstance(document, dict):
        raise malformed(why)
    written_as = document.get("format")
    if type(written_as) is not int or written_as < _FORMAT:
        raise malformed('it has no "format" number')
    if written_as > _FORMAT:
        raise Misconfigured(f"The key in {source} has a newer format. Upgrade Onceward.")
    keys = document.get("keys")
    if not isinstance(keys, dict) or not keys:
        raise malformed('it has no "keys"')
    for version, secret in keys.items():
        if not _VERSION.fullmatch(version):
            raise malformed("a key's version is not a positive whole number")
        if not isinstance(secret, str) or not _SECRET.fullmatch(secret):
            raise malformed(f"key {version} is not 64 hexadecimal digits")
    return {int(version): bytes.fromhex(secret) for version, secret in keys.items()}


def _text(keys: dict[int, bytes]) -> str:
    return json.dumps(_document(keys), indent=2) + "\n"


def _document(keys: dict[int, bytes]) -> dict[str, object]:
    return {"format": _FORMAT, "keys": {str(v): keys[v].hex() for v in sorted(keys)}}


def require_same(known: dict[int, str], ours: dict[int, str], source: KeySource) -> None:
    """Compares the fingerprints that a ledger knows with those of the keys in `source`."""
    if isinstance(source, KeyVariable):
        name, update = str(source), "Give it the current key's contents."
        replace = "Give it the ledger's own."
    else:
        name = f"The key file {source}"
        update = "Copy the current key file here, or point ONCEWARD_KEY_FILE at it."
        replace = "Point ONCEWARD_KEY_FILE at the ledger's own."
    for version, expected in sorted(known.items()):
        if version not in ours:
            raise Misconfigured(
                f"{name} lacks version {version}, with which this ledger is sealed. {update}"
            )
        if ours[version] != expected:
            raise Misconfigured(
                f"{name} is the wrong key: this ledger is sealed with another "
                f"(version {version} differs). {replace}"
            )
