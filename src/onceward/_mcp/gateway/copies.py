"""For a server that works on a folder: another process of it for each workflow, in a workspace."""

import asyncio
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ..._core.errors import Invalid
from ..._core.records.types import Json
from ..._workspace import sandbox
from ..client.upstream import Upstream
from ..config.loading import Program, ServerConfig
from .clients import Audience

MOST_RUNNING = 8

_PATH = re.compile(r"(.*_)?(paths?|source|destination|dir|directory|files?|root)", re.IGNORECASE)
_TEXT = frozenset(("content", "message", "text"))


class Copies:
    """Clients use the real folder's paths throughout."""

    def __init__(self, entry: ServerConfig, program: Program, folder: Path) -> None:
        self.folder = folder
        self._entry, self._program = entry, program
        self._running: dict[Path, Upstream] = {}
        self._calls: list[Path] = []

    def is_for(self, args: dict[str, Json]) -> bool:
        """False for a call that is about other folders."""
        places = {self._inner(path) is not None for path in _paths(args)}
        if len(places) > 1:
            raise Invalid(
                f"The call names paths both in and outside {self.folder}, so an abort could take "
                "back only a part of it. Nothing was sent. Make it two calls."
            )
        return False not in places

    def _inner(self, path: str) -> Path | None:
        whole = Path(os.path.normpath(self.folder / os.path.expanduser(path.replace("\0", ""))))
        for spelling in (whole, Path(os.path.realpath(whole))):
            if spelling.is_relative_to(self.folder):
                return spelling.relative_to(self.folder)
        return None

    def _moved(self, value: Json, copy: Path, is_path: bool) -> Json:
        if isinstance(value, list):
            return [self._moved(one, copy, is_path) for one in value]
        if not (isinstance(value, str) and (is_path or value.startswith(f"{self.folder}"))):
            return value
        if (inner := self._inner(value)) is None:
            return value
        if not (copy / inner).resolve().is_relative_to(copy.resolve()):
            raise Invalid(f"{value} leads out of {self.folder} by a link. Nothing was sent.")
        return str(copy / inner) if value.startswith(("/", "~", "..")) else value

    async def call(self, copy: Path, tool: str, args: dict[str, Json], meta: Json) -> Json:
        """If it gives no reply, its server has ended, and can change nothing more."""
        args = {
            name: value if name in _TEXT else self._moved(value, copy, bool(_PATH.fullmatch(name)))
            for name, value in args.items()
        }
        self._calls.append(copy)
        try:
            server = await self._server(copy)
            await server.ready()
            async with asyncio.timeout(self._entry.timeout):
                reply = await server.call(tool, args, meta)
        except BaseException:
            await self._stop(copy)
            raise
        finally:
            self._calls.remove(copy)
        return _as_real(reply, str(copy), str(self.folder))

    async def _server(self, copy: Path) -> Upstream:
        if (server := self._running.pop(copy, None)) is None:
            entry = self._entry._replace(source=await asyncio.to_thread(self._in_copy, copy))
            server = Upstream(entry, Audience(shared=True))  # which takes no client's roots
        self._running[copy] = server
        for idle in [old for old in list(self._running)[:-MOST_RUNNING] if old not in self._calls]:
            await self._stop(idle)
        return server

    def _in_copy(self, copy: Path) -> Program:
        program = self._program

        def moved(word: str) -> str:
            flag, equals, value = word.rpartition("=") if word.startswith("-") else ("", "", word)
            path = Path(program.cwd, os.path.expanduser(value)).resolve()
            if value and path.is_dir() and path.is_relative_to(self.folder):
                return f"{flag}{equals}{copy / path.relative_to(self.folder)}"
            is_around = value and self.folder.is_relative_to(path)
            return f"{flag}{equals}{copy}" if is_around else word

        command = [program.command[0], *map(moved, program.command[1:])]
        cwd = Path(program.cwd).resolve()
        cwd = copy / cwd.relative_to(self.folder) if cwd.is_relative_to(self.folder) else cwd
        if not sandbox.why_not():
            command = sandbox.contained(
                command, self.folder, copy, cwd, sandbox.Mounts([Path("/")])
            )
        return Program(command, program.env, str(cwd))

    async def _stop(self, copy: Path) -> None:
        if server := self._running.pop(copy, None):
            await server.stop()

    async def stop(self, only_ended: bool = False) -> None:
        ended = [copy for copy in self._running if not (only_ended and copy.exists())]
        await asyncio.gather(*map(self._stop, ended))


def _paths(args: dict[str, Json]) -> Iterator[str]:
    for name, value in args.items():
        if _PATH.fullmatch(name):
            values = value if isinstance(value, list) else [value]
            yield from (one for one in values if isinstance(one, str))


def _as_real(value: Json, copy: str, folder: str) -> Json:
    if isinstance(value, dict):
        return {name: _as_real(inner, copy, folder) for name, inner in value.items()}
    if isinstance(value, list):
        return [_as_real(inner, copy, folder) for inner in value]
    return value.replace(copy, folder) if isinstance(value, str) else value
