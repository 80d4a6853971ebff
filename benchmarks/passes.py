"""Single passes beside llama.cpp's, interleaved: python -m benchmarks.passes --model MODEL

It times reading a prompt, then passes of one row and of eight after it. It also reads as much
memory as the weights take, which is the least that a pass can cost. For Linux with no GPU.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks.gguf_file import write_gguf
from prompt_lookup import load
from prompt_lookup.cli.command import Parser, ranged, run_command
from prompt_lookup.cli.tables import print_table, spread
from prompt_lookup.cpu.leaves import weight_memory
from prompt_lookup.loading.hub import locate
from prompt_lookup.machine import threads
from prompt_lookup.ranges import Range

_Feed = Callable[[list[int], int], None]  # these tokens, after that many cached ones
_PASSES = 5  # in each turn, of which the median counts


def _ours(model: Any) -> _Feed:
    cache = model.make_cache()

    def feed(tokens: list[int], cached: int) -> None:
        cache.truncate(cached)
        cache.reserve(cached + len(tokens))
        for start in range(0, len(tokens), model.prefill_step):
            chunk = tokens[start : start + model.prefill_step]
            model(chunk, cache, last_only=not cached)
            cache.keep(range(len(chunk)))

    return feed


def _llama_cpp(folder: Path, context: int) -> _Feed:
    """Only its last row gets logits, where all of ours do, so its eight rows are a little cheap."""
    from llama_cpp import Llama

    with TemporaryDirectory() as temporary:
        write_gguf(folder, None, path := Path(temporary, "model.gguf"))
        model = Llama(str(path), n_ctx=context + 16, n_threads=threads(), verbose=False)

    def feed(tokens: list[int], cached: int) -> None:
        model.n_tokens = cached
        model.eval(tokens)

    return feed


def _seconds(work: Callable[..., Any], *args: Any) -> float:
    began = time.perf_counter()
    work(*args)
    return time.perf_counter() - began


def _measure() -> None:
    parser, positive = Parser(description=__doc__), ranged(Range(int, 1))
    parser.add_argument("--model")
    parser.add_argument("--context", type=positive, default=400, help="the prompt's tokens")
    parser.add_argument("--repeats", type=positive, default=5)
    args = parser.parse_args()
    model, _ = load(folder := locate(args.model))
    engines = [_ours(model), _llama_cpp(folder, args.context)]
    ids = np.random.default_rng(0).integers(model.args.vocab_size, size=args.context + 8).tolist()
    parts = np.array_split(weight_memory(model).view(np.int64), threads())
    times: dict[str, Any] = defaultdict(lambda: ([], []))
    for feed in engines:
        feed(ids[:8], 0)  # warm up
    with ThreadPoolExecutor(threads()) as pool:
        for turn in range(args.repeats):
            for i in (turn % 2, 1 - turn % 2):
                time.sleep(0.1)  # for the other's threads to stop spinning
                times[f"a prompt of {args.context}"][i].append(_seconds(engines[i], ids[8:], 0))
                for name, n in (("1 row", 1), ("8 rows", 8)):
                    each = [_seconds(engines[i], ids[:n], args.context) for _ in range(_PASSES)]
                    times[name][i].append(median(each))
            reads = [_seconds(lambda: list(pool.map(np.max, parts))) for _ in range(_PASSES)]
            times["reading the weights"][0].append(median(reads))

    table = [["", "ours, ms", "llama.cpp, ms", "our speed over its", "over our 1 row"]]
    for name, (ours, theirs) in times.items():
        ours, theirs = 1000 * np.array(ours), 1000 * np.array(theirs)
        peer = [spread(theirs, 1), spread(theirs / ours)] if len(theirs) else ["", ""]
        table.append([name, spread(ours, 1), *peer, spread(ours / times["1 row"][0] / 1000)])
    print_table(table)
    print(f"The weights take {weight_memory(model).nbytes / 1e9:.2f} GB.")


if __name__ == "__main__":
    run_command(_measure)
