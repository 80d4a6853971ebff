"""The prompts that `bench.py run` times: its own, or those of a file."""

from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks.records import read_records
from prompt_lookup.cli.texts import join
from prompt_lookup.core.errors import InputError
from prompt_lookup.engine.query import KEYS

_EXAMPLES = Path(__file__).parent.parent / "examples"
_BUILT_IN = [  # category, file, request
    ("code edit", "inventory.py", "Rewrite this code with the class renamed to Warehouse."),
    ("code edit", "retry.js", "Rewrite this function with let in place of var."),
    ("summary", "tides.txt", "Summarise this article in one paragraph."),
    ("summary", "outage.txt", "Summarise this report for a manager."),
    ("question", "tides.txt", "According to the text, why are the tides in Fundy so large?"),
    ("question", "outage.txt", "What caused the errors, and which changes were agreed?"),
    ("maths", "", "A train covers 180 km in 2 hours, then 120 km in 3. What is its mean speed?"),
    ("maths", "", "Pens cost $3 and pads $5. I buy 14 items for $54. How many are pens? Explain."),
    ("open chat", "", "Write a short story about a lighthouse that is afraid of the dark."),
    ("open chat", "", "I want to start running. What advice would you give a beginner?"),
]


def _question(record: Any) -> tuple[str, str]:
    if unused := record.keys() & {*KEYS} - {"prompt"}:
        raise ValueError(f"the benchmark cannot apply its {min(unused)}")
    turns = record["turns"] if "turns" in record else [record["prompt"]]
    if not (isinstance(turns, list) and turns and isinstance(turns[0], str)):
        raise ValueError("its prompt or its first turn is not text")
    turns[0].encode()  # JSON can contain a lone surrogate
    return str(record.get("category", "prompts")), turns[0]


def read_workload(path: Path | None, per_category: int | None) -> list[tuple[str, str]]:
    """Return (category, prompt) pairs. Only the first turn of a Spec-Bench question is used."""
    if path is None:
        prompts = [
            (category, join([name and (_EXAMPLES / name).read_text("utf-8"), request]))
            for category, name, request in _BUILT_IN
        ]
    else:
        remedy = 'give lines like {"prompt": "..."}, or lines with a category and a list of turns'
        prompts = read_records(path, _question, remedy)
        if not prompts:
            raise InputError(f"{path} has no prompts; {remedy}")
    seen: Counter[str] = Counter()
    chosen = []
    for category, prompt in prompts:
        seen[category] += 1
        if per_category is None or seen[category] <= per_category:
            chosen.append((category, prompt))
    return chosen
