"""Several clients at once: python bench.py batching WORK [options]

WORK is a file in Spec-Bench's format, whose open chat is used, or "edits" for renames in functions
of Python's standard library. Each client sends one prompt, and all start together. The time
includes the prompts. Every measurement has a new server, which has seen none of them before.
"""

import calendar
import colorsys
import fnmatch
import inspect
import random
import shlex
import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.gguf_file import write_gguf
from benchmarks.llama_batch import decode_together
from benchmarks.servers import MAIN, ask, running
from benchmarks.workload import read_workload
from prompt_lookup import Tokenizer
from prompt_lookup.cli.command import Parser, ranged
from prompt_lookup.cli.stderr import note
from prompt_lookup.cli.tables import print_table, spread
from prompt_lookup.core.errors import InputError
from prompt_lookup.core.ranges import Range
from prompt_lookup.loading.checkpoint import eos_ids
from prompt_lookup.loading.hub import locate

_OPEN_CHAT = ("writing", "roleplay", "stem", "humanities")
_OURS = "batched, with drafts"


class _Speed(NamedTuple):
    in_all: float  # tokens per second, until the last reply ends
    each: float  # the mean of each client's tokens per second, including its wait


_Speeds = dict[tuple[str, int], list[_Speed]]  # by server and number of clients, for each round


def _prompts(work: str) -> list[str]:
    if work == "edits":
        modules = colorsys, calendar, fnmatch, shlex, statistics
        functions = [
            f for module in modules for _, f in inspect.getmembers(module, inspect.isfunction)
        ]
        sources = {f.__name__: inspect.getsource(f) for f in functions}
        prompts = [
            f"{source}\nRewrite this code with {name} renamed to new_{name}. Reply with code only."
            for name, source in sources.items()
            if 350 < len(source) < 700
        ]
    else:
        prompts = [text for kind, text in read_workload(Path(work), None) if kind in _OPEN_CHAT]
    if not prompts:
        raise InputError(f"{work} has no open chat; give categories among {', '.join(_OPEN_CHAT)}")
    return random.Random(0).sample(prompts, len(prompts))


def _speed(replies: list[tuple[int, float]]) -> _Speed:
    tokens, seconds = zip(*replies, strict=True)
    return _Speed(sum(tokens) / max(seconds), mean(n / s for n, s in replies))


def _ours(folder: Path, flags: list[str], prompts: list[str], limit: int) -> _Speed:
    def one(prompt: str) -> tuple[int, float]:
        reply = ask(client, [prompt], max_tokens=limit)
        return reply.usage.completion_tokens, time.perf_counter() - began

    with running(*MAIN, str(folder), "--serve", *flags) as (client, _):
        ask(client, ["Hi"], max_tokens=4)  # warm up
        began = time.perf_counter()
        with ThreadPoolExecutor(len(prompts)) as pool:
            return _speed(list(pool.map(one, prompts)))


def _llama_cpp(folder: Path, gguf: Path, prompts: list[str], limit: int) -> _Speed:
    tokenizer = Tokenizer(folder)
    ids = [tokenizer.encode_chat(prompt) for prompt in prompts]
    return _speed(decode_together(gguf, ids, limit, eos_ids(folder, tokenizer)))


def _draw(speeds: _Speeds, picture: Path) -> None:
    import matplotlib.pyplot as plt

    figure, sides = plt.subplots(1, 2, figsize=(8, 3.6), layout="constrained", sharey=True)
    counts = sorted({n for _, n in speeds})
    for field, (axes, title) in enumerate(zip(sides, ["In all", "For each client"], strict=True)):
        for name in sorted({name for name, _ in speeds}):
            rates = [median(speed[field] for speed in speeds[name, n]) for n in counts]
            axes.plot(counts, rates, marker="o", label=name)
        axes.set(title=title, xlabel="clients", xticks=counts)
    sides[0].set(ylabel="tokens per second", ylim=0)
    sides[1].legend(frameon=False)
    plt.rcParams["svg.fonttype"] = "none"
    figure.savefig(picture, metadata={"Creator": None, "Date": None})


def _print(speeds: _Speeds) -> None:
    table = [["clients", "server", "total tokens/s", "per client", "our speed-up over this row"]]
    for name, n in sorted(speeds, key=lambda key: (key[1], key[0] != _OURS, key[0])):
        in_all, each = zip(*speeds[name, n], strict=True)
        over = [ours.in_all / its for ours, its in zip(speeds[_OURS, n], in_all, strict=True)]
        ratio = "" if name == _OURS else spread(over)
        table.append([str(n), name, spread(in_all, 1), spread(each, 1), ratio])
    print_table(table)


def main(parser: Parser, arguments: list[str]) -> None:
    positive = ranged(Range(int, 1))
    parser.add_argument("work")
    parser.add_argument("--model")
    parser.add_argument("--clients", type=positive, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--max-tokens", "-m", type=positive, default=128)
    parser.add_argument("--repeats", type=positive, default=3)
    parser.add_argument(
        "--llama-cpp", action="store_true", help="it needs llama-cpp-python and gguf"
    )
    parser.add_argument("--picture", type=Path, help="draw the speeds here; it needs matplotlib")
    args = parser.parse_args(arguments)
    if args.picture and not find_spec("matplotlib"):
        parser.error("--picture needs matplotlib; run: pip install matplotlib")
    folder = locate(args.model)
    prompts = cycle(_prompts(args.work))
    most = max(args.clients)
    batched = ["--parallel", str(most)]
    engines = {
        _OURS: partial(_ours, folder, batched),
        "batched, no drafts": partial(_ours, folder, [*batched, "--drafter", "none"]),
        "one at a time, with drafts": partial(_ours, folder, ["--parallel", "1"]),
    }
    speeds: _Speeds = defaultdict(list)
    with TemporaryDirectory() as temporary:
        if args.llama_cpp:
            write_gguf(folder, None, gguf := Path(temporary, "model.gguf"))
            engines["llama.cpp, batched"] = partial(_llama_cpp, folder, gguf)
        rng = random.Random(0)
        for n in args.clients * args.repeats:
            asked = list(islice(prompts, n))
            for name in rng.sample(list(engines), len(engines)):
                speeds[name, n].append(speed := engines[name](asked, args.max_tokens))
                note(f"{n} at once, {name}: {speed.in_all:.1f} tokens/s")
    _print(speeds)
    if args.picture:
        _draw(speeds, args.picture)
