"""Rebuild the recordings of Mistral-7B: python bench.py replies CLONE > replies.jsonl

CLONE is a clone of https://github.com/apoorvumang/prompt-lookup-decoding, in which Apoorv Saxena
published greedy replies of Mistral-7B-Instruct-v0.1. They are text, so they are encoded again,
with the tokenizer that mistral-common ships.
"""

import json
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor

from prompt_lookup.cli.command import Parser
from prompt_lookup.core.errors import InputError, reading

_FILES = {"cnn_dm_outputs": "summarize", "hagrid_outputs": "qa", "mt_bench_output": "chat"}
HALVES = {"even": slice(0, None, 2), "odd": slice(1, None, 2), "both": slice(None)}


def mistral_tokenizer(name: str = "tokenizer.model.v1") -> Path:
    if not (spec := find_spec("mistral_common")):
        raise InputError("Mistral's tokenizer is missing; run: pip install mistral-common")
    return Path(str(spec.origin)).parent / "data" / name


def _exchanges(row: Any, category: str) -> Iterator[tuple[str, str, str]]:
    """Yield the category, prompt and reply of each exchange in a row."""
    replies = [r["response_text"] for r in row["response_mistral7b"] if r["gen_func"] == "greedy"]
    if category != "chat":
        yield category, row["prompt"], replies[0]
        return
    first = f"[INST] {row['prompt'][0]} [/INST]"
    yield "chat-1", first, replies[0]
    yield "chat-2", f"{first}{replies[0]} [INST] {row['prompt'][1]} [/INST]", replies[1]


def main(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("clone", type=Path, metavar="CLONE")
    parser.add_argument("--half", choices=HALVES, default="both", help="rows count from 0")
    args = parser.parse_args(arguments)
    pieces = SentencePieceProcessor(model_file=str(mistral_tokenizer()))
    lines = []
    for name, kind in _FILES.items():
        path = args.clone / "data" / f"{name}.json"
        with reading(path, "name a clone of apoorvumang/prompt-lookup-decoding"):
            rows = json.loads(path.read_bytes())[HALVES[args.half]]
            for category, prompt, reply in (x for row in rows for x in _exchanges(row, kind)):
                alone = pieces.encode(prompt)
                both = pieces.encode(prompt + reply)
                # The prompt's last token may have merged with the reply's first.
                cut = len(alone) - (both[: len(alone)] != alone)
                ids = {"prompt_ids": [pieces.bos_id(), *both[:cut]]}
                record = {"category": category, **ids, "tokens": [*both[cut:], pieces.eos_id()]}
                lines.append(json.dumps(record, separators=(",", ":")))
    for line in lines:
        print(line)
