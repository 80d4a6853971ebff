"""A long document and a new question: python -m benchmarks.prompt_cache [--model MODEL]

Each round asks another question, in two new processes: one with --prompt-cache, and one without.
The document is the first 4,000 tokens of Python's own argparse.py.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from prompt_lookup import Tokenizer
from prompt_lookup.cli.command import Parser, run_command
from prompt_lookup.cli.tables import print_table, spread
from prompt_lookup.loading.hub import locate

_MAIN = [sys.executable, str(Path(__file__).parent.parent / "main.py"), "--json", "--quiet"]
_QUESTIONS = ["What is this module for?", "Name one class in it.", "How is help text wrapped?"]


def _answer(question: str, *flags: str) -> dict[str, Any]:
    began = time.perf_counter()
    reply = json.loads(subprocess.check_output([*_MAIN, *flags, "-m", "8", "--prompt", question]))
    return reply | {"process_seconds": time.perf_counter() - began}


def _measure() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--model")
    tokenizer = Tokenizer(folder := locate(parser.parse_args().model))
    ids = tokenizer.encode(Path(argparse.__file__).read_text("utf-8"))[:4000]
    with TemporaryDirectory() as temporary:
        (document := Path(temporary, "document")).write_text(tokenizer.decode(ids), "utf-8")
        plain = "--model", str(folder), "--file", str(document)
        cached = *plain, "--prompt-cache", str(stored := Path(temporary, "cache"))
        _answer("Summarise this.", *cached)
        size = sum(path.stat().st_size for path in stored.iterdir())
        pairs = [(_answer(text, *plain), _answer(text, *cached)) for text in _QUESTIONS]
    table = [["seconds", "without", "with", "times sooner"]]
    for name, key in (("to the first token", "prefill_seconds"), ("in all", "process_seconds")):
        slow, fast = zip(*((a[key], b[key]) for a, b in pairs), strict=True)
        ratios = [a / b for a, b in zip(slow, fast, strict=True)]
        table.append([name, spread(slow, 1), spread(fast, 1), spread(ratios, 1)])
    print_table(table)
    same = sum(a["tokens"] == b["tokens"] for a, b in pairs)
    print(f"{same} of {len(pairs)} replies are the same. The folder took {size / 1e9:.2f} GB.")


if __name__ == "__main__":
    run_command(_measure)
