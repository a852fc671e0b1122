"""Tells whose process is at the other end of a loopback connection. Only Linux can say."""

import ipaddress
import os
import struct
from pathlib import Path

TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))
REMEMBERED = 1000

Address = tuple[str, int]


class Peers:
    def __init__(self) -> None:
        self._known: dict[int, Address] = {}

    def is_ours(self, peer: Address, server: Address) -> bool:
        """Whether it is this user's, or root's. uvicorn makes one `peer` for each connection."""
        if id(peer) not in self._known:  # not by its value, since another user may get that port
            # A reading of the table can miss a row while other sockets close.
            if not any(_owner(peer, server) in (os.geteuid(), 0) for _ in range(3)):
                return False
            if len(self._known) >= REMEMBERED:
                self._known.clear()
            self._known[id(peer)] = peer
        return True


def _owner(peer: Address, server: Address) -> int | None:
    for table in filter(Path.exists, TABLES):
        with table.open() as rows:
            for row in rows:
                if f":{peer[1]:04X} " not in row:
                    continue
                _, local, remote, *_, uid, _, inode = row.split()[:10]
                # A socket that its process has closed has no inode, and is shown as root's.
                if inode != "0" and (_address(local), _address(remote)) == (peer, server):
                    return int(uid)
    return None


def _address(text: str) -> Address:
    """The table has each 32 bits of a host in the machine's own byte order."""
    host, _, port = text.partition(":")
    words = struct.unpack(f">{len(host) // 8}I", bytes.fromhex(host))
    found = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
    return str(getattr(found, "ipv4_mapped", None) or found), int(port, 16)
