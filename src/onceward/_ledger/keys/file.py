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
from ..._files import LARGEST, durable

_FORMAT = 1
_SECRET_BYTES = 32
_VERSION = re.compile(r"[1-9][0-9]{0,8}")
_SECRET = re.compile(r"[0-9a-fA-F]{64}")


def load(path: Path) -> dict[int, bytes]:
    """The file's secrets by version."""
    with _using(path, "read") as real:
        return _read(real)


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
        raise Misconfigured(
            f"Cannot {verb} the key file {real}: {error.strerror}. Run as its owner, or point "
            "ONCEWARD_KEY_FILE at a file in a folder that this user can write."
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
        mode = path.stat().st_mode
    except FileNotFoundError:
        raise Misconfigured(
            f"There is no key file at {path}. For a new ledger, run `onceward keys new`. For an "
            "existing one, point ONCEWARD_KEY_FILE at the key file that sealed it."
        ) from None
    if not stat.S_ISREG(mode):
        raise Misconfigured(f"{path} is not a file. Point ONCEWARD_KEY_FILE at the key file.")
    if mode & 0o066:
        raise Misconfigured(
            f"Other users can read or write the key file {path} (mode {stat.S_IMODE(mode):04o}). "
            f"Run `chmod 600 {shlex.quote(str(path))}`."
        )
    with path.open("rb") as file:
        return _parse(path, file.read(LARGEST + 1))


def _parse(path: Path, content: bytes) -> dict[int, bytes]:
    def malformed(fault: str) -> Misconfigured:
        return Misconfigured(
            f"The key file {path} is malformed: {fault}. Restore it from a backup. Only if it has "
            "sealed nothing, remove it and run `onceward keys new`."
        )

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
        raise Misconfigured(f"The key file {path} has a newer format. Upgrade Onceward.")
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
    document = {"format": _FORMAT, "keys": {str(v): keys[v].hex() for v in sorted(keys)}}
    return json.dumps(document, indent=2) + "\n"
