"""A credential's file, read again whenever it changes, so that a new key needs no restart."""

import os
import stat
from pathlib import Path

from .. import _settings
from .._core.errors import Invalid, Misconfigured
from .._core.messaging.wire import Credential
from .._files import private

LARGEST = 64 << 10


class Kept:
    """One that has no file, such as a paired site's."""

    def __init__(self, credential: Credential) -> None:
        self._credential = credential

    def current(self) -> Credential:
        return self._credential


def source_of(credential: str | os.PathLike[str] | Credential) -> "Kept | CredentialFile":
    return Kept(credential) if isinstance(credential, Credential) else CredentialFile(credential)


class CredentialFile:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        if _settings.is_pasted(os.fspath(path)):
            raise _settings.pasted("credential")
        self._path = Path(path).absolute()
        self._stamp: tuple[int, int, int] | None = None
        self.current()

    def current(self) -> Credential:
        try:
            status = self._path.stat()
            if (stamp := (status.st_ino, status.st_ctime_ns, status.st_size)) != self._stamp:
                self._credential, self._stamp = self._read(status), stamp
        except OSError as error:
            raise Misconfigured(
                f"The credential {self._path} cannot be read: {error.strerror}."
            ) from None
        return self._credential

    def _read(self, status: os.stat_result) -> Credential:
        path = self._path
        if not stat.S_ISREG(status.st_mode):
            raise Misconfigured(f"The credential {path} is not a file.")
        if private.is_exposed(path, status):
            raise Misconfigured(
                f"Others can read or change the credential {path}. Run `chmod 600` on it."
            )
        try:
            with path.open("rb") as file:
                return Credential.read(file.read(LARGEST))
        except Invalid as error:
            raise Misconfigured(f"{path} cannot be used. {error}") from None
