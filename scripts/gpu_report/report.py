"""The report's file: one JSON object a line, appended as each result arrives."""

import json
from datetime import UTC, datetime
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
_FORMAT_VERSION = 1


class Report:
    """One stage's view of `report.jsonl`. A later run adds to the file, so that it never loses an earlier one."""

    def __init__(self, folder: Path, stage: str) -> None:
        self._path, self._stage = folder / "report.jsonl", stage
        self._num_printed = len(whole_lines(self._path))

    def write(self, **values: object) -> None:
        time = datetime.now(UTC).isoformat(timespec="seconds")
        with self._path.open("a") as file:
            file.write(json.dumps({"version": _FORMAT_VERSION, "time": time, "stage": self._stage, **values}) + "\n")

    def print_new(self) -> None:
        """Prints the lines that any process has added since the last call."""
        for line in whole_lines(self._path)[self._num_printed :]:
            values = {key: value for key, value in json.loads(line).items() if key not in ("version", "time", "stage")}
            print(f"{self._stage:<9}", "  ".join(f"{key}={value}" for key, value in values.items()), flush=True)
            self._num_printed += 1


def whole_lines(path: Path) -> list[str]:
    """Returns the lines of a file that another process may be writing, without one that has no end yet."""
    return path.read_text().split("\n")[:-1] if path.exists() else []
