"""Time `prompt_lookup.compat` against mlx-lm itself: python bench.py drop-in [--model M]

By default the model is random and narrow, so that few guesses are right. With no GPU, each row also
costs a whole pass. That is the worst case, in which drafting cannot gain anything.
"""

import random
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import mlx.core as mx
import mlx_lm
from mlx_lm.sample_utils import make_sampler

from benchmarks.random_mistral import NARROW, write_mistral
from prompt_lookup import compat
from prompt_lookup.cli.command import Parser, ranged
from prompt_lookup.cli.tables import print_table, spread
from prompt_lookup.core.ranges import Range
from prompt_lookup.measuring.tasks import TASKS

_TOKENS = 100


def _speed(library: Any, model: Any, tokenizer: Any, temp: float, seed: int) -> float:
    """Return the tokens per second of one reply, not counting its first token."""
    mx.random.seed(seed)
    # a repeated prompt would let the drafter copy the last reply
    prompt = f"{seed}. {TASKS['open chat']}"
    responses = library.stream_generate(
        model, tokenizer, prompt, _TOKENS, sampler=make_sampler(temp)
    )
    times = [perf_counter() for _ in responses]
    return (len(times) - 1) / (times[-1] - times[0])


def main(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("--model", help="a folder or a repo that mlx-lm loads")
    parser.add_argument("--repeats", type=ranged(Range(int, 1)), default=5, metavar="N")
    args = parser.parse_args(arguments)
    with TemporaryDirectory() as temporary:
        if not args.model:
            write_mistral(Path(temporary), NARROW, layers=4)
        model, tokenizer, *_ = mlx_lm.load(args.model or temporary)
    table = [["Tokens/s", "mlx-lm", "`compat`", "`compat` / mlx-lm"]]
    for name, temp in (("Greedy", 0.0), ("Sampled", 0.8)):
        rounds = [
            {x: _speed(x, model, tokenizer, temp, seed) for x in random.sample([mlx_lm, compat], 2)}
            for seed in range(1 + args.repeats)
        ]
        # skip the warm-up round
        theirs, ours = ([each[x] for each in rounds[1:]] for x in (mlx_lm, compat))
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        table.append([name, spread(theirs, 1), spread(ours, 1), spread(ratios)])
    print_table(table)
