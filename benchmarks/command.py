"""Time the whole command against llama.cpp's: python bench.py command [--model M]

Each run is a new process that answers one open-chat question, with its files in the system's cache.
`llama-completion` must be on the path, and the model must be a SmolLM2. llama.cpp gets the same
prompt, a context that just fits, and no warm-up pass, since that is its quickest start.
"""

import os
import random
import shutil
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import NamedTuple

from benchmarks.gguf_file import write_gguf
from benchmarks.servers import MAIN
from prompt_lookup import InputError, Tokenizer
from prompt_lookup.cli.command import Parser, ranged
from prompt_lookup.cli.tables import print_table, spread
from prompt_lookup.core.ranges import Range
from prompt_lookup.loading.hub import default_model, locate
from prompt_lookup.measuring.tasks import TASKS
from prompt_lookup.system.machine import has_gpu, threads

_TOKENS = 100
_QUESTIONS = (  # model-written
    TASKS["open chat"],
    "Write a short story about a lighthouse keeper.",
    "Why is the sky blue by day and red at sunset? Explain it in detail.",
)


class _Timing(NamedTuple):
    first: float  # seconds until the first output
    whole: float  # seconds until the process exits


def _time(command: list[str]) -> _Timing:
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    began = perf_counter()
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=environment,
    ) as process:
        assert process.stdout
        while process.stdout.read(1).isspace():
            pass
        first = perf_counter() - began
        process.stdout.read()
    if process.returncode:
        raise InputError(f"{' '.join(command[:4])} failed; run it by itself to see why")
    return _Timing(first, perf_counter() - began)


def _commands(model: str, program: str, gguf: Path, question: str) -> dict[str, list[str]]:
    tokenizer = Tokenizer(locate(model))
    ids = tokenizer.encode_chat(question)
    theirs = [program, "--model", str(gguf), "--temp", "0", "--n-predict", str(_TOKENS)]
    theirs += ["--prompt", b"".join(map(tokenizer.spelling, ids)).decode(), "--no-display-prompt"]
    theirs += ["--ctx-size", str(len(ids) + _TOKENS + 16), "--no-conversation", "--no-warmup"]
    theirs += ["--fit", "off"] + ([] if has_gpu() else ["--threads", str(threads())])
    ours = [*MAIN, model, "--prompt", question, "-m", str(_TOKENS)]
    return {"ours": ours, "llama-completion": theirs}


def main(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("--model", default=default_model())
    parser.add_argument("--repeats", type=ranged(Range(int, 1)), default=3, metavar="N")
    args = parser.parse_args(arguments)
    if not (program := shutil.which("llama-completion")):
        raise InputError("llama-completion is not on the path; build llama.cpp, and add it")
    rounds = []
    with TemporaryDirectory() as temporary:
        write_gguf(locate(args.model), None, gguf := Path(temporary, "m.gguf"), with_tokenizer=True)
        os.sync()  # otherwise the system would still be writing the file during the timing
        pairs = [_commands(args.model, program, gguf, question) for question in _QUESTIONS]
        for pair in pairs[:1] + pairs * args.repeats:  # the first round only warms up
            rounds.append({name: _time(pair[name]) for name in random.sample([*pair], 2)})
    ours, theirs = ([each[name] for each in rounds[1:]] for name in pairs[0])
    table = [["Seconds", "To the first token", f"To {_TOKENS} tokens, and the exit"]]
    for name, timings in zip(pairs[0], (ours, theirs), strict=True):
        table.append([name, *map(spread, zip(*timings, strict=True))])
    ratios = [(b.first / a.first, b.whole / a.whole) for a, b in zip(ours, theirs, strict=True)]
    print_table([*table, ["Speed-up over llama.cpp", *map(spread, zip(*ratios, strict=True))]])
