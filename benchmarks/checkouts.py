"""This checkout beside another: python -m benchmarks.checkouts OTHER [options] [main.py's flags]

Each prompt runs in a new process of each checkout's main.py, and the two take turns to go first.
Ratios are ours over the other's: for all prompts together, and then the range over single ones.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.workload import read_workload
from prompt_lookup.cli.command import Parser, note, run_command
from prompt_lookup.cli.tables import print_table

_OURS = Path(__file__).parent.parent
_Reply = dict[str, Any]
_MEASURES = {  # a count, and the key of what it is divided by
    "tokens per pass": (lambda reply: reply["passes"] + reply["accepted"], "passes"),
    "tokens/s": (lambda reply: reply["passes"] + reply["accepted"], "decode_seconds"),
    "prompt tokens/s": (lambda reply: len(reply["prompt_ids"]), "prefill_seconds"),
}


def _reply(checkout: Path, prompt: str, flags: list[str]) -> _Reply:
    command = [sys.executable, "main.py", "--json", "--quiet", "--prompt", "-", *flags]
    return json.loads(subprocess.check_output(command, cwd=checkout, input=prompt.encode()))


def _cell(pairs: list[dict[Path, _Reply]], other: Path, measure: str) -> str:
    count, key = _MEASURES[measure]

    def rate(some: list[dict[Path, _Reply]], side: Path) -> float:
        return sum(count(pair[side]) for pair in some) / sum(pair[side][key] for pair in some)

    ours, theirs = rate(pairs, _OURS), rate(pairs, other)
    each = [rate([pair], _OURS) / rate([pair], other) for pair in pairs]
    return f"{ours:.2f} / {theirs:.2f} = {ours / theirs:.3f} ({min(each):.2f}-{max(each):.2f})"


def _measure() -> None:
    parser = Parser(description=__doc__, allow_abbrev=False)
    parser.add_argument("other", type=Path)
    parser.add_argument("--data", type=Path, help="prompts in Spec-Bench's format")
    parser.add_argument("--per-category", type=int)
    parser.add_argument("--repeats", type=int, default=1)
    args, flags = parser.parse_known_args()
    groups: dict[str, list[dict[Path, _Reply]]] = {"all": []}
    for i, (category, prompt) in enumerate(
        read_workload(args.data, args.per_category) * args.repeats
    ):
        note(f"Prompt {i + 1}: {category}")
        order = (_OURS, args.other) if i % 2 else (args.other, _OURS)
        pair = {side: _reply(side, prompt, flags) for side in order}
        if all(reply["passes"] for reply in pair.values()):
            groups["all"].append(pair)
            groups.setdefault(category, []).append(pair)
    table = [["", *_MEASURES, "same replies"]]
    for name, pairs in groups.items():
        same = sum(pair[_OURS]["tokens"] == pair[args.other]["tokens"] for pair in pairs)
        cells = [_cell(pairs, args.other, measure) for measure in _MEASURES]
        table.append([name, *cells, f"{same} of {len(pairs)}"])
    print_table(table)


if __name__ == "__main__":
    run_command(_measure)
