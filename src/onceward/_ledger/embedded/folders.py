"""Private folders, and short names for those whose path cannot hold a socket."""

import hashlib
import os
import stat
from contextlib import suppress
from pathlib import Path

from onceward._core.errors import Misconfigured

# A socket's path has at most 103 bytes on macOS, and 107 on Linux.
_LONGEST = 103 - len("/socket/.s.PGSQL.65535")


def make_private(folder: Path) -> None:
    """Leave `folder` existing, ours and closed to others. Existing parents are not touched."""
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
            raise Misconfigured(
                f"The embedded database needs {folder} to be a folder of this user's, but it is "
                f"a link or belongs to another (uid {found.st_uid}). Run as its owner, or point "
                "ONCEWARD_HOME at a short path of your own."
            )
        if stat.S_IMODE(found.st_mode) != 0o700:
            folder.chmod(0o700)
    except OSError as error:
        raise Misconfigured(
            f"Cannot create {folder} for the embedded database: {error.strerror}. "
            "Point ONCEWARD_HOME at a folder that this user can write."
        ) from error


def short_name(folder: Path) -> Path:
    """`folder` itself if a URL can name a socket in it, else the place for a link to it."""
    text = str(folder)
    # libpq splits a host at commas, even encoded ones.
    if len(text) <= _LONGEST and text.isascii() and text.isprintable() and "," not in text:
        return folder
    # Not $TMPDIR: it may be long too, and every process must arrive at the same name.
    digest = hashlib.sha256(os.fsencode(folder)).hexdigest()[:24]
    return Path(f"/tmp/onceward-{os.geteuid()}", digest)


def link(folder: Path) -> None:
    """Make the short name lead to `folder`."""
    if (name := short_name(folder)) != folder:
        make_private(name.parent)
        with suppress(FileExistsError):
            name.symlink_to(folder)


def unlink(folder: Path) -> None:
    if (name := short_name(folder)) != folder:
        name.unlink(missing_ok=True)
