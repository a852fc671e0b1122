"""Whether a file that holds a secret, or says who may act, is kept from other users."""

import os
from pathlib import Path


def others_can_write(path: Path, status: os.stat_result) -> bool:
    return bool(status.st_mode & 0o022) and not is_mounted(path, status)


def is_exposed(path: Path, status: os.stat_result) -> bool:
    """Whether others can change it, or can read it with nobody having meant them to.

    Root can hand a secret to another user only by letting a group, or all, read it.
    """
    closed = 0o066
    if status.st_uid == 0 and os.geteuid() != 0:
        closed = 0o022
    elif status.st_uid == 0 and status.st_gid != 0:
        closed = 0o026
    return bool(status.st_mode & closed) and not is_mounted(path, status)


def is_mounted(path: Path, status: os.stat_result) -> bool:
    """Whether it is on a read-only volume of its own, as a container's secrets are.

    The mode means little there, since only that container sees the volume. A home that has merely
    been made read-only, as systemd can do, is no such volume.
    """
    if not os.statvfs(path).f_flag & os.ST_RDONLY:
        return False
    home = os.path.expanduser("~")
    return status.st_dev != os.stat(home if os.path.exists(home) else "/").st_dev
