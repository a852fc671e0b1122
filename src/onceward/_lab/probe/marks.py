"""Writes verdicts into a contract file."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ..._contracts.files import read_json, validated
from ..._contracts.format import ContractFile, ToolContract
from ..._contracts.pins import pin
from ..._core.errors import Invalid
from ..._core.records.types import Json
from ..._files import durable
from .verdicts import Finding

_OF_RESERVATION = {"confirm": "expires_in", "cancel": "expires_in"}


class Marks:
    """`seed` is what a new file starts from, and `probed` has the contracts under test."""

    def __init__(
        self,
        path: Path,
        seed: ContractFile | None,
        probed: Mapping[str, ToolContract],
        listed: Mapping[str, Json],
    ) -> None:
        self._path, self._real = path, Path(os.path.realpath(path))
        self._seed, self._probed, self._listed = seed, probed, listed
        # So that no effect is caused for verdicts that could not be kept.
        with self._locked(), tempfile.TemporaryFile(dir=self._real.parent):
            self._read()

    def write(self, findings: Sequence[Finding]) -> None:
        with self._locked(), durable.writing(self._real) as file:
            document = self._read()
            for name in self._probed:
                self._mark(document["tools"], name, [f for f in findings if f.tool == name])
            text = json.dumps(document, indent=2, ensure_ascii=False) + "\n"
            file.write(text.encode(errors="backslashreplace"))

    def _read(self) -> Json:
        if not self._real.exists():
            return _as_written(self._seed) if self._seed else {"format": 1, "tools": {}}
        document = read_json(self._path)
        for name, kept in validated(ContractFile, document, str(self._path)).tools.items():
            if name in self._probed and not self._is_probed(name, kept):
                raise Invalid(
                    f"{self._path} has another contract for {name} than the one under test, so it "
                    "cannot take the verdicts. Give it as --contracts too, or mark another file."
                )
        return document

    def _is_probed(self, name: str, kept: ToolContract) -> bool:
        probed = self._probed[name]
        pinned = kept.pin in (None, probed.pin, pin(self._listed[name]))
        return (
            pinned
            and kept.model_copy(update={"pin": probed.pin, "probed": probed.probed}) == probed
        )

    def _mark(self, tools: dict[str, Json], name: str, findings: Sequence[Finding]) -> None:
        contract = self._probed[name]
        entry = tools.get(name) or _as_written(contract)
        verdicts = _verdicts(findings, entry.get("probed", {}))
        # `probed` has no place for it, and the gateway must not go on taking the tool for a read.
        writes = verdicts.pop("read_only", None) == "refuted"
        if not (verdicts or writes):
            return
        tools[name] = entry
        if writes:
            entry["read_only"] = False
        else:
            entry["probed"] = entry.get("probed", {}) | verdicts
        for tool in ({name} | contract.hook_tools()) & tools.keys() & self._listed.keys():
            tools[tool]["pin"] = tools[tool].get("pin") or pin(self._listed[tool])

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            with durable.locked(self._real.parent):
                yield
        except OSError as error:
            raise Invalid(f"{self._path} cannot be written: {error.strerror}.") from None


def _as_written(part: ContractFile | ToolContract) -> Json:
    return part.model_dump(mode="json", by_alias=True, exclude_unset=True)


def _verdicts(findings: Sequence[Finding], earlier: Mapping[str, str]) -> dict[str, str]:
    """An undo is refuted with any of its own properties, and a reservation with either sequel."""
    groups: dict[str, list[Finding]] = {}
    for finding in findings:
        head = finding.property.partition(".")[0]
        if head != "observation" and not finding.property.endswith("settles_in"):
            groups.setdefault(_OF_RESERVATION.get(head, head), []).append(finding)
    verdicts = {}
    for name, group in groups.items():
        # What was refuted before may be the very part that went untested now.
        needed = [f for f in group if "." not in f.property or earlier.get(name) == "refuted"]
        if any(finding.verdict == "refuted" for finding in group):
            verdicts[name] = "refuted"
        elif all(finding.verdict == "established" for finding in needed):
            verdicts[name] = "established"
    return verdicts
