"""All of `auto`'s work for a pass of seven guesses: python -m benchmarks.drafting [--model MODEL]

A real model writes open chat, and its passes are recorded. Then they are run again for a drafter
that has 32,000 more tokens of text before the prompt. Drafting and learning are timed, and so is
finding each row's likeliest tokens, which a GPU would do in the pass.
"""

import lzma
from importlib.resources import files
from time import perf_counter

import numpy as np

from benchmarks.workload import read_workload
from prompt_lookup import AutoDrafter, PromptLookupDecoder, load, load_prior
from prompt_lookup.cli.command import Parser, run_command
from prompt_lookup.cli.tables import print_table, spread
from prompt_lookup.proposals import begin_reply, report_step

_CONTEXT, _REPEATS = 32_000, 7


def _measure() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--model")
    model, tokenizer = load(parser.parse_args().model)
    prior = load_prior(tokenizer)
    corpus = lzma.decompress((files("prompt_lookup") / "data" / "corpus.txt.xz").read_bytes())
    before = tokenizer.encode(corpus[: 8 * _CONTEXT].decode(errors="ignore"))[:_CONTEXT]
    texts = [text for category, text in read_workload(None, None) if category == "open chat"]
    replies = [
        (ids, list(PromptLookupDecoder(model, AutoDrafter(7, prior=prior)).steps(ids, 200)))
        for ids in map(tokenizer.encode_chat, texts)
    ]
    rounds = []
    for _ in range(_REPEATS):
        times = []
        for ids, (first, *steps) in replies:
            begin_reply(drafter := AutoDrafter(7, prior=prior), before + ids + first.tokens)
            for step in steps:
                began = perf_counter()
                drafter.propose()
                drafted = perf_counter()
                report_step(drafter, step)
                finding = step.likeliest.seconds if step.likeliest else 0.0
                times.append([drafted - began, perf_counter() - drafted, finding])
        rounds.append(1000 * np.mean(times, axis=0))
    parts = np.array(rounds)
    columns = [*parts.T, parts.sum(axis=1)]
    heading = ["drafting, ms", "learning", "finding the likeliest", "in all"]
    print_table([heading, [spread(column.tolist()) for column in columns]])


if __name__ == "__main__":
    run_command(_measure)
