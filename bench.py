"""Measure drafters: on recorded replies, on a live model, or the bare cost of a pass."""

import json
import sys
from argparse import Namespace
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any

import prompt_lookup as pl
from benchmarks.tables import curve_table, details, run_table, table_of
from prompt_lookup.cli.command import Parser, command, ranged
from prompt_lookup.cli.flags import add_flags
from prompt_lookup.cli.settings import ModelSettings, SpeedFlags
from prompt_lookup.cli.tables import Table, print_table
from prompt_lookup.core.errors import InputError
from prompt_lookup.core.ranges import SAMPLING, Range

_DRAFTING = (
    "n_draft",
    "ngram_max",
    "ngram_min",
    "short_tail",
    "most_recent",
    "no_prior",
    "draft_from",
    "draft_model",
)
# Each of these is a module of benchmarks/, which reads its own flags.
_OTHERS = {
    "command": "time the whole command beside llama.cpp's",
    "mistral-shape": "time random weights of Mistral-7B's shape, on recorded replies",
    "drop-in": "time prompt_lookup.compat beside mlx-lm",
    "host": "time the host's work in a pass",
    "batching": "time several clients at once",
    "edits": "edit real files, and judge the results",
    "agents": "give a small agent some tasks",
    "replies": "rebuild the recordings of Mistral-7B",
    "conversations": "rebuild recorded conversations",
    "fit-auto": "fit auto's starting weights to recordings",
}


def _replay(args: Namespace) -> tuple[Any, list[Table]]:
    from benchmarks.replay_command import draw, score_all, swept

    results = score_all(args)
    if args.picture:
        draw(results, args.picture)
    output = results[0] | {"results": results, "tokenizer": args.tokenizer, **_provenance()}
    labels = "drafter", *swept(args)
    table = curve_table(results, *labels) if swept(args) else table_of(results)
    return output, [table, *details(results, *labels)]


def _run(args: Namespace) -> tuple[Any, list[Table]]:
    from benchmarks.run import run_benchmark
    from prompt_lookup.loading.hub import default_model

    if args.temp and args.peers is not None:
        raise InputError("the peers are timed only on greedy replies; drop --temp or --peers")
    if not (rows := run_benchmark(args)):
        raise InputError("every reply ended at its first token; use other prompts")
    output = {"results": rows, "model": args.model or default_model(), "drafters": args.drafters}
    output |= {"temp": args.temp, "seed": args.seed, **_provenance()}
    return output, [run_table(rows), *details(rows, "engine", "setting")]


def _costs(args: Namespace) -> tuple[Any, list[Table]]:
    import numpy as np

    from prompt_lookup.measuring.costs import as_curve, time_passes

    model, _ = pl.load(args.model, args.dtype, args.pure_mlx)
    seconds = np.concatenate(list(islice(time_passes(model, args.context), 1, 1 + args.repeats)))
    medians = np.median(seconds, axis=0)
    costs = medians / medians[0]
    table = [["rows", "ms", "range", "relative"]] + [
        [str(i + 1), f"{ms:.1f}", f"{min(each):.1f}-{max(each):.1f}", f"{costs[i]:.2f}"]
        for i, (ms, each) in enumerate(zip(1000 * medians, 1000 * seconds.T, strict=True))
    ]
    # The JSON has the format that `replay --cost-curves` reads.
    return {"relative": as_curve(costs), "seconds": as_curve(medians)}, [table]


def _provenance() -> dict[str, Any]:
    from prompt_lookup.system.machine import hardware, versions

    peers = "mlx-lm", "transformers", "llama-cpp-python"
    return {"versions": versions(*peers), "hardware": hardware()}


def _parse() -> Namespace:
    parser = Parser(description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="BENCHMARK")
    replay = commands.add_parser("replay", help="score drafters on recorded replies, with no model")
    run = commands.add_parser("run", help="time the drafters against plain decoding")
    costs = commands.add_parser("costs", help="time passes of 1 to 32 rows")
    positive = ranged(Range(int, 1))

    add = replay.add_argument
    add(
        "file", type=Path, help="lines of JSON with prompt_ids and tokens, as main.py --json prints"
    )
    add("--drafter", dest="drafters", action="append", metavar="D", help="as main.py's; repeatable")
    add("--drafters", action="extend", nargs="+", metavar="D", help="several at once")
    add_flags(replay, "drafting", SpeedFlags, *_DRAFTING)
    sizes = ranged(Range(int, 0, 256))
    add("--sizes", type=sizes, nargs="+", metavar="N", help="try each as --n-draft")
    ngram = ranged(Range(int, 1, 32))
    add("--ngram-sizes", type=ngram, nargs="+", metavar="N", help="try each as --ngram-max")
    add("--picture", type=Path, metavar="FILE", help="with --sizes, plot them; needs matplotlib")
    add(
        "--tokenizer",
        metavar="T",
        help="a tokenizer.model, folder or repo, for auto's prior (default: the recording's model)",
    )
    curves = Path(__file__).parent / "benchmarks" / "cost_curves.json"
    add("--cost-curves", type=Path, default=curves, metavar="FILE", help="default: those shipped")
    add("--curve", metavar="NAME", help="the costs to model (default: the file's first)")
    add("--remember", action="store_true", help="auto: draw on the conversations before each")
    add(
        "--pass-ms",
        type=ranged(Range(float, 0.001, 10**6)),
        metavar="MS",
        help="how long a plain pass takes; the drafter's real time is then charged too",
    )
    for flag, what in (("--idle-ms", "pass"), ("--sampling-ms", "token")):
        text = f"with --pass-ms: the host's other time for each {what}, which is charged too"
        add(flag, type=ranged(Range(float, 0, 10**6)), default=0.0, metavar="MS", help=text)

    add = run.add_argument
    add("--data", type=Path, metavar="FILE", help='lines of {"prompt": ...}, or Spec-Bench')
    add("--per-category", type=positive, metavar="N", help="use the first N prompts of each")
    limit = ranged(Range(int, 2))
    add("--max-tokens", "-m", type=limit, default=128, metavar="N", help="default: 128")
    add("--repeats", type=positive, default=1, metavar="N", help="default: 1")
    usual = ["auto", "lookup", "ngram"]
    add("--drafters", nargs="*", default=usual, metavar="D", help=f"default: {' '.join(usual)}")
    add_flags(run, "drafting", SpeedFlags, *_DRAFTING)
    add("--temp", type=ranged(SAMPLING["temp"]), default=0.0, metavar="T", help="default: 0")
    add("--seed", type=ranged(SAMPLING["seed"]), default=0, metavar="N", help="default: 0")
    add(
        "--peers",
        nargs="*",
        choices=["mlx-lm", "transformers", "llama.cpp", "llama-server"],
        help="also time these (default: all that are installed)",
    )

    add = costs.add_argument
    add("--context", type=positive, default=400, metavar="N", help="tokens cached (default: 400)")
    add("--repeats", type=positive, default=5, metavar="N", help="default: 5")

    for subparser in (replay, run):
        subparser.add_argument(
            "--per-prompt", action="store_true", help="add a row for each prompt"
        )
        subparser.add_argument("--by-depth", action="store_true", help="add acceptance by depth")
    for subparser, function in ((replay, _replay), (run, _run), (costs, _costs)):
        subparser.add_argument(
            "--json", action="store_true", help="print JSON in place of the table"
        )
        subparser.set_defaults(function=function)
    for subparser in (run, costs):
        add_flags(subparser, "model", ModelSettings, "model", "dtype", "pure_mlx")
    for name, text in _OTHERS.items():
        commands.add_parser(name, help=text)
    return parser.parse_args()


@command
def main() -> int | None:
    if (name := "".join(sys.argv[1:2])) in _OTHERS:
        module = import_module(f"benchmarks.{name.replace('-', '_')}")
        return module.main(Parser(f"bench.py {name}", description=module.__doc__), sys.argv[2:])
    args = _parse()
    result, tables = args.function(args)
    if args.json:
        print(json.dumps(result))
    for i, table in enumerate([] if args.json else tables):
        print(end="\n" * bool(i))
        print_table(table)
    return None


if __name__ == "__main__":
    main()
