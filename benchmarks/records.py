"""The benchmarks' input files, and their per-pass counters."""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from prompt_lookup import Step
from prompt_lookup.core.errors import reading

_Record = TypeVar("_Record")


def read_records(path: Path, parse: Callable[[Any], _Record], remedy: str) -> list[_Record]:
    """Read a file with one JSON value on each line. A bad line is reported with its number."""
    with reading(path, remedy):
        lines = path.read_bytes().splitlines()
    records = []
    for number, line in enumerate(lines, 1):
        if line.strip():
            with reading(f"line {number} of {path}", remedy):
                try:
                    value = json.loads(line)
                except json.JSONDecodeError as error:  # the error's own text would say "line 1"
                    raise ValueError(f"{error.msg}, at column {error.colno}") from None
                records.append(parse(value))
    return records


@dataclass
class Depths:
    """For each depth, the passes that reached it with a guess, and those that accepted it."""

    offered: Counter[int] = field(default_factory=Counter)
    kept: Counter[int] = field(default_factory=Counter)

    def count(self, step: Step) -> None:
        self.offered.update(d for d, row in enumerate(step.rows, 1) if row in step.draft.parents)
        self.kept.update(range(1, len(step.rows)))

    def __add__(self, other: "Depths") -> "Depths":
        return Depths(self.offered + other.offered, self.kept + other.kept)

    def rows(self) -> list[dict[str, Any]]:
        return [
            {"depth": d, "offered": n, "kept": self.kept[d], "acceptance": self.kept[d] / n}
            for d, n in sorted(self.offered.items())
        ]
