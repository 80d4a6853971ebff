"""Time Mistral-7B without its weights: python bench.py mistral-shape REPLIES

The time of a pass does not depend on the values of the weights. So random 4-bit weights of the
true shape run every pass in full, and each pick is then replaced by the token that Mistral-7B
really wrote. `auto` is given no logits to learn from, because these say nothing about the reply.
llama-server gets the same weights as Q4_0, and a grammar that allows only the recorded tokens.
"""

import random
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import prompt_lookup as pl
from benchmarks import llama_server
from benchmarks.gguf_file import write_gguf
from benchmarks.random_mistral import LAYERS, MISTRAL_7B, write_mistral
from benchmarks.replay import Recording, read_replies
from prompt_lookup.cli.command import Parser, ranged
from prompt_lookup.cli.stderr import note
from prompt_lookup.cli.tables import Table, print_table, spread
from prompt_lookup.core.logits import Logits
from prompt_lookup.core.ranges import Range
from prompt_lookup.core.runner import Runner
from prompt_lookup.drafters.factory import DrafterFactory
from prompt_lookup.extensions.generation import CheckedGeneration
from prompt_lookup.measuring.timing import Run, speed

Setting = Callable[[Recording], Run]
_WARM_UP_TOKENS = 32


class _Forced(CheckedGeneration):
    """A reply that runs the model, but takes its picks from a recording."""

    def __init__(self, model: Runner, reply: Recording, drafter: pl.Drafter) -> None:
        limit = len(reply.tokens)
        super().__init__(model, model.make_cache(), reply.prompt_ids, limit, drafter, pl.Sampler())
        self._recording = reply.prompt_ids + reply.tokens

    def pick(self, logits: Logits, row: int, kept: list[int]) -> int:
        super().pick(logits, row, kept)  # this waits for the pass
        return self._recording[len(self.tokens) + len(kept)]

    def report(self, step: pl.Step, seconds: float) -> None:
        step.output = None
        super().report(step, seconds)


def _run_ours(model: Runner, drafters: DrafterFactory, reply: Recording) -> Run:
    generation = _Forced(model, reply, drafters.new())
    times = [perf_counter()]
    times += [perf_counter() for step in generation.run() if step]
    tokens = generation.tokens[generation.prompt_length :]
    return Run(tokens, times[1] - times[0], times[-1] - times[1], len(times) - 2)


def _our_settings(folder: Path, draft_model: str | None) -> dict[str, Setting]:
    model, tokenizer = pl.load(folder)
    factories = {
        "plain": DrafterFactory(pl.Drafter),
        "auto": DrafterFactory(tokenizer=tokenizer),
    }
    if draft_model:
        small = pl.load_draft_model(draft_model, tokenizer)
        factories["auto and draft model"] = DrafterFactory(tokenizer=tokenizer, draft_model=small)
    return {f"ours, {name}": partial(_run_ours, model, each) for name, each in factories.items()}


def _run_llama_server(program: str, gguf: Path, flags: str, reply: Recording) -> Run:
    """Time one reply.

    Plain decoding takes the same time for any tokens, so it runs without the grammar.
    """
    grammar = "root ::= " + " ".join(f"<[{token}]>" for token in reply.tokens)
    forcing = {"grammar": grammar} if flags else {"ignore_eos": True}
    run = llama_server.complete(program, gguf, flags, reply.prompt_ids, len(reply.tokens), forcing)
    if flags and run.tokens != reply.tokens:
        raise pl.InputError("llama-server did not follow the recording; use a newer build")
    return run


def _table(runs: dict[str, list[Run]], prompt_tokens: int) -> Table:
    """Ratios are taken reply by reply, and shown as their median and range."""
    baselines = ["ours, plain", "ours, auto"]
    if peers := [name for name in runs if not name.startswith("ours")]:
        baselines.append(max(peers, key=lambda name: speed(runs[name])))
    table = [["", "tokens/s", *(f"over {name}" for name in baselines)]]
    table[0] += ["tokens/pass", "prompt tokens/s"]
    for name, each in runs.items():
        row = [name, f"{speed(each):.1f}"]
        for baseline in baselines:
            pairs = zip(each, runs[baseline], strict=True)
            row.append(spread([speed([run]) / speed([other]) for run, other in pairs]))
        passes = sum(run.passes or 0 for run in each)
        row.append(f"{sum(len(run.tokens) - 1 for run in each) / passes:.2f}" if passes else "")
        row.append(f"{prompt_tokens / sum(run.prefill_seconds for run in each):.0f}")
        table.append(row)
    return table


def _chosen_replies(args: Namespace) -> list[Recording]:
    replies = [reply for reply in read_replies(args.file) if len(reply.tokens) > 2]
    categories = sorted({reply.category for reply in replies})
    if args.category not in (None, *categories):
        raise pl.InputError(f"{args.file} has no {args.category}; use {', '.join(categories)}")
    chosen = [reply for reply in replies if args.category in (None, reply.category)]
    # The final EOS is dropped, because llama-server fails if it accepts one as a guess under a
    # grammar. All engines get the same tokens.
    return [
        Recording(reply.prompt_ids, reply.tokens[:-1][: args.max_tokens])
        for reply in chosen[: args.replies]
    ]


def _parse(parser: Parser, arguments: list[str]) -> Namespace:
    add = parser.add_argument
    positive = ranged(Range(int, 1))
    add("file", type=Path, metavar="REPLIES", help="recordings, from `bench.py replies`")
    add("--category", metavar="NAME", help="use only these replies, such as chat-1")
    add("--replies", type=positive, default=5, metavar="N", help="use the first N (default: 5)")
    limit = ranged(Range(int, 2))
    add("--max-tokens", "-m", type=limit, default=128, metavar="N", help="default: 128")
    add("--draft-model", metavar="MODEL", help="also time auto with this draft model")
    add("--peer", action="store_true", help="also time llama-server, which must be on the path")
    add("--layers", type=positive, default=LAYERS, metavar="N", help=f"default: {LAYERS}")
    return parser.parse_args(arguments)


def main(parser: Parser, arguments: list[str]) -> None:
    args = _parse(parser, arguments)
    replies = _chosen_replies(args)
    if max(max(r.prompt_ids + r.tokens) for r in replies) >= MISTRAL_7B["vocab_size"]:
        raise pl.InputError(f"{args.file} has ids that Mistral-7B lacks; use `bench.py replies`")
    program = llama_server.find() if args.peer else None
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        note("Writing random weights...")
        write_mistral(folder, MISTRAL_7B, args.layers)
        if program:
            write_gguf(folder, None, folder / "model.gguf", with_tokenizer=True)
        settings = _our_settings(folder, args.draft_model)
        for setting in settings.values():
            setting(Recording(replies[0].prompt_ids, replies[0].tokens[:_WARM_UP_TOKENS]))
        if program:
            run = partial(_run_llama_server, program, folder / "model.gguf")
            for name, flags in llama_server.SETTINGS.items():
                settings[f"llama-server, {name}"] = partial(run, flags)

        runs: dict[str, list[Run]] = {name: [] for name in settings}
        shuffler = random.Random(0)
        for number, reply in enumerate(replies, 1):
            note(f"Reply {number} of {len(replies)}")
            for name in shuffler.sample(list(settings), len(settings)):
                runs[name].append(settings[name](reply))
    print_table(_table(runs, sum(len(reply.prompt_ids) for reply in replies)))
