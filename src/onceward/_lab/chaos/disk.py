"""A file system whose power can be cut: ext4 on a loop device.

Killing a server loses nothing that it has handed to the kernel. The image behind the device has
only what the kernel wrote out, which is all that a disk would have.

After the kill, the file system is shut down without flushing, and the server restarts from a copy
of the image. The mounts are in a private namespace. The shutdown and each unmount first check that
the folder is on our loop device, and otherwise fail the cycle and leave it alone.
"""

import contextlib
import fcntl
import os
import shutil
import struct
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

# Mounts made in here end with the last process, however it ends, and free their loop devices.
PRIVATE = ("unshare", "--mount", "--ipc")

_SIZE = 96 << 20
_LOOP_MAJOR = 7
_SHUTDOWN, _WITHOUT_FLUSHING = 0x8004587D, 2  # EXT4_IOC_SHUTDOWN, EXT4_GOING_FLAGS_NOLOGFLUSH


class Disk:
    def __init__(self, image: Path, at: Path) -> None:
        self._image, self._at = image, at
        self._device: int | None = None  # of the image, while it is mounted

    def create(self, contents: Path) -> None:
        _format(self._image)
        self._at.mkdir()
        self._mount()
        (self._at / "lost+found").rmdir()
        _run("cp", "--archive", f"{contents}/.", self._at)
        _run("sync", "--file-system", self._at)

    def cut_power(self) -> None:
        """Whoever used it must be dead. Afterwards it is mounted again, as after a reboot."""
        # Or the kernel could write during the copy, which would then be of no one moment.
        with self._opened() as folder:
            fcntl.ioctl(folder, _SHUTDOWN, struct.pack("I", _WITHOUT_FLUSHING))
        copy = self._image.with_suffix(".cut")
        _run("cp", "--sparse=always", self._image, copy)
        self._unmount()
        copy.replace(self._image)
        self._mount()

    def remove(self) -> None:
        if self._device is not None:
            self._unmount("--lazy")

    def _mount(self) -> None:
        _run("mount", "-o", "loop,noatime", self._image, self._at)
        device = self._at.stat().st_dev
        if device == self._at.parent.stat().st_dev or os.major(device) != _LOOP_MAJOR:
            raise RuntimeError(f"After `mount`, {self._at} is not on a loop device of its own.")
        self._device = device

    def _unmount(self, *options: str) -> None:
        # An open descriptor would keep it busy, so the check ends first.
        with self._opened():
            pass
        _run("umount", *options, self._at)
        self._device = None

    @contextlib.contextmanager
    def _opened(self) -> Iterator[int]:
        """Without the image on it, the folder is the host's, and a shutdown would stop the host."""
        folder = os.open(self._at, os.O_RDONLY | os.O_DIRECTORY)
        try:
            if os.fstat(folder).st_dev != self._device:
                raise RuntimeError(f"Refusing to touch {self._at}: the image is not mounted there.")
            yield folder
        finally:
            os.close(folder)


def obstacle(scratch: Path) -> str | None:
    """Why the power cannot be cut on this host; None if it can."""
    if sys.platform != "linux" or os.geteuid() != 0:
        return "it takes root on Linux"
    for program in ("unshare", "mkfs.ext4", "mount", "umount"):
        if not shutil.which(program):
            return f"`{program}` is not installed"
    image = scratch / "trial.img"
    try:
        _format(image)
        _run(*PRIVATE, "mount", "-o", "loop", image, scratch)
    except OSError as error:
        return str(error)
    finally:
        image.unlink(missing_ok=True)
    return None


def _format(image: Path) -> None:
    with image.open("wb") as file:
        file.truncate(_SIZE)
    _run("mkfs.ext4", "-q", "-b", "4096", "-E", "lazy_itable_init=0", image)


def _run(*command: str | Path) -> None:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise OSError(f"`{command[0]}` failed: {' '.join(done.stderr.split())}")
