"""Whom the server runs as. PostgreSQL refuses to run as root.

Under root it runs as `nobody`, with one capability that lets it pass through root's private
folders. The cluster's outer folder stays root's and 0700, so other processes of `nobody` reach
neither data nor socket, and the kernel does not let them trace a process with more capabilities.
"""

import os
import pwd
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from onceward._core.errors import Misconfigured

# The first only reads. Containers usually withhold it, and grant the second.
_CAPABILITIES = ("dac_read_search", "dac_override")


@dataclass(frozen=True, slots=True)
class Account:
    prefix: tuple[str, ...] = ()
    owner: tuple[int, int] | None = None

    def make_folder(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, exist_ok=True)
        if self.owner:
            os.chown(folder, *self.owner, follow_symlinks=False)


def environment() -> dict[str, str]:
    """For the server and the programs around it, none of which is given the ledger's key."""
    return {name: value for name, value in os.environ.items() if name != "ONCEWARD_KEY"}


def choose(private: Path) -> Account:
    """An account that can enter `private`, a 0700 folder of the current user's."""
    if os.geteuid() != 0:
        return Account()
    setpriv = shutil.which("setpriv") or shutil.which("setpriv", path=os.defpath)
    if setpriv is None:
        raise _impossible("the `setpriv` program of util-linux is not installed")
    try:
        nobody = pwd.getpwnam("nobody")
    except KeyError:
        raise _impossible("there is no user `nobody`") from None
    for capability in _CAPABILITIES:
        prefix = (
            setpriv,
            f"--reuid={nobody.pw_uid}",
            f"--regid={nobody.pw_gid}",
            "--clear-groups",
            "--no-new-privs",
            f"--inh-caps=+{capability}",
            f"--ambient-caps=+{capability}",
            # Without this access(2), by which PostgreSQL finds its programs, ignores capabilities.
            "--securebits=+no_setuid_fixup",
        )
        trial = subprocess.run(
            [*prefix, "/bin/sh", "-c", 'cd "$0"', private],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=environment(),
        )
        if trial.returncode == 0:
            return Account(prefix, (nobody.pw_uid, nobody.pw_gid))
    raise _impossible(
        "that takes the capabilities SETUID, SETGID, SETPCAP and DAC_OVERRIDE "
        f"({trial.stderr.decode(errors='replace').strip()})"
    )


def _impossible(reason: str) -> Misconfigured:
    return Misconfigured(
        f"PostgreSQL will not run as root, and cannot be started as `nobody` here: {reason}. "
        "Run as a normal user, or set ONCEWARD_DATABASE_URL to a server of your own."
    )
