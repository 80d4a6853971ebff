"""Rebuild recorded conversations: python bench.py conversations KIND PATH > replies.jsonl

KIND    PATH
coding  the folder miniswe/ of https://github.com/LMCache/lmcache-agent-trace (Apache-2.0)
tools   historical_trajectories/gpt-4o-airline.json of https://github.com/sierra-research/tau-bench
        (MIT)
chat    the folder data/arena-bench-v1 of https://github.com/lmarena/arena-hard-auto, at commit
        37a9d217 (Apache-2.0)
turns   lines of JSON like {"turns": [[what the model was given, its reply], ...]}

It prints one line for each turn, as `bench.py replay` reads them, in Mistral's v1 tokenizer. The
agents were other models, so a replay shows how repetitive the work is, not what Mistral would say.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor

from benchmarks.replies import HALVES, mistral_tokenizer
from prompt_lookup.cli.command import Parser
from prompt_lookup.core.errors import InputError, reading

_Turns = list[tuple[str, str]]  # the model's new input, and its next reply


def _lines(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]


def _coding(folder: Path) -> Iterator[_Turns]:
    """Yield each agent run up to its first repeated reply, because loops flatter any drafter."""
    for path in sorted(folder.glob("*.jsonl")):
        turns: _Turns = []
        earlier = ""
        for call in sorted(_lines(path), key=lambda call: call["timestamp"]):
            if any(call["output"] == reply for _, reply in turns):
                break
            turns.append((call["input"].removeprefix(earlier), call["output"]))
            earlier = call["input"]
        yield turns


def _tools(path: Path) -> Iterator[_Turns]:
    runs = [run for run in json.loads(path.read_bytes()) if run["trial"] == 0]
    for run in sorted(runs, key=lambda run: run["task_id"]):
        turns = []
        given = []
        for message in run["traj"]:
            text = message.get("content") or ""
            if message["role"] != "assistant":
                given.append(text)
                continue
            functions = [call["function"] for call in message.get("tool_calls") or ()]
            calls = [
                {"name": f["name"], "arguments": json.loads(f["arguments"])} for f in functions
            ]
            turns.append(("\n\n".join(given), text + (json.dumps(calls) if calls else "")))
            given = []
        yield turns


def _chat(folder: Path) -> Iterator[_Turns]:
    """Yield the chats, without those that contain a web address."""
    asked = {row["question_id"]: row["turns"] for row in _lines(folder / "question.jsonl")}
    for row in _lines(folder / "model_answer" / "Mistral-7B-Instruct-v0.1.jsonl"):
        turn = asked[row["question_id"]][0], row["choices"][0]["turns"][0]
        if not re.search(r"https?://|www\.", "\n".join(turn)):
            yield [turn]


def _turns(path: Path) -> Iterator[_Turns]:
    return (row["turns"] for row in _lines(path))


def main(parser: Parser, arguments: list[str]) -> None:
    kinds = {"coding": _coding, "tools": _tools, "chat": _chat, "turns": _turns}
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("path", type=Path)
    parser.add_argument("--half", choices=HALVES, default="both", help="they count from 0")
    args = parser.parse_args(arguments)
    pieces = SentencePieceProcessor(model_file=str(mistral_tokenizer()))
    lines = []
    with reading(args.path, "see --help for what each kind needs"):
        for number, turns in enumerate(list(kinds[args.kind](args.path))[HALVES[args.half]]):
            ids = [pieces.bos_id()]
            for given, reply in turns:
                ids += pieces.encode(f"[INST] {given} [/INST]")
                tokens = [*pieces.encode(reply.strip()), pieces.eos_id()]
                record = {"conversation": number, "prompt_ids": ids, "tokens": tokens}
                lines.append(json.dumps(record, separators=(",", ":")))
                ids += tokens
    if not lines:
        raise InputError(f"{args.path} has no conversations; see --help for what each kind needs")
    for line in lines:
        print(line)
