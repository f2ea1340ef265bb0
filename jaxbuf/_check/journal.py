"""The files through which a child reports. What it has written survives its crash."""

import json
import pathlib
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]


class CheckJournal:
    """A folder with a list of events, and the arrays that some of them name.

    | Kind of event | Fields |
    | --- | --- |
    | `began` | `task` |
    | `device` | `platform`, `model`, `count`, `runtime` |
    | `result` | `scenario`, `storage`, `route` |
    | `time` | `loop`, `subject`, `seconds` |
    | `error` | `task`, `text` |
    | `note`, `logged` | `text` |
    | `finished` | |
    """

    def __init__(self, folder: pathlib.Path) -> None:
        self.folder = folder
        self._events = folder / "entries.jsonl"

    def write(self, kind: str, **fields: Any) -> None:
        with self._events.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"kind": kind, **fields}) + "\n")

    def read(self, kind: str) -> list[dict[str, Any]]:
        if not self._events.exists():
            return []
        *whole_lines, _ = self._events.read_text(encoding="utf-8").split("\n")
        return [event for event in map(json.loads, whole_lines) if event["kind"] == kind]

    def save(self, scenario: str, storage: str, arrays: Arrays) -> None:
        np.savez(self._file(scenario, storage), **arrays)  # type: ignore[arg-type]

    def load(self, scenario: str, storage: str) -> Arrays:
        with np.load(self._file(scenario, storage)) as arrays:
            return dict(arrays)

    def _file(self, scenario: str, storage: str) -> pathlib.Path:
        return self.folder / f"{scenario}-{storage}.npz"
