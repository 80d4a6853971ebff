"""Time every setting of every engine on every prompt, interleaved, and summarize the results.

Each engine runs in its own process, so that threads and peak memory are measured separately. Only
one runs at a time. The order is shuffled for each prompt, so that drift favours none of them.
"""

import random
import resource
import sys
from argparse import Namespace
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import mlx.core as mx

from benchmarks.engines import ENGINES, DraftedRun
from benchmarks.records import Depths
from benchmarks.workload import read_workload
from prompt_lookup import Tokenizer
from prompt_lookup.cli.stderr import note
from prompt_lookup.cli.texts import read_files
from prompt_lookup.measuring.timing import Contender, Run, speed
from prompt_lookup.runners.load import locate_any
from prompt_lookup.system.machine import has_gpu

_settings: dict[str, dict[str, Contender]] = {}  # the settings of the engine in this process


def _load(engine: str, folder: Path, args: Namespace, sample: list[int]) -> list[str]:
    _settings[engine] = ENGINES[engine](folder, args)
    for setting in _settings[engine].values():
        setting(sample[:8], 4)  # warm up
    return list(_settings[engine])


def _run(engine: str, setting: str, prompt: list[int], limit: int) -> tuple[Run, int]:
    run = _settings[engine][setting](prompt, limit)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return run, max(peak * (1 if sys.platform == "darwin" else 1024), mx.get_peak_memory())


@dataclass(frozen=True)
class Trial:
    number: int
    category: str
    prompt_tokens: int
    runs: dict[tuple[str, str], Run]  # by engine and setting


def summarise(trials: list[Trial], engine: str, setting: str) -> dict[str, Any] | None:
    """Summarize one setting.

    Its speed-up is over our plain decoding of the same prompts, and its changed replies are counted
    against the same engine's plain decoding.
    """
    key = (engine, setting)
    base = ("ours", "plain")
    ran = [t for t in trials if key in t.runs]
    timed = [t for t in ran if len(t.runs[key].tokens) > 1 and len(t.runs[base].tokens) > 1]
    if not timed:
        return None

    def speedup(some: list[Trial]) -> float:
        return speed([t.runs[key] for t in some]) / speed([t.runs[base] for t in some])

    runs = [t.runs[key] for t in timed]
    each = [speedup([t]) for t in timed]
    passes = sum(run.passes or 0 for run in runs)
    by_prompt = [
        {
            "prompt": t.number,
            "category": t.category,
            "tokens": len(run.tokens),
            "passes": run.passes,
            "tokens_per_second": speed([run]),
            "speedup": speedup([t]),
        }
        for t, run in zip(timed, runs, strict=True)
    ]
    return {
        "engine": engine,
        "setting": setting,
        "tokens_per_second": speed(runs),
        "speedup": speedup(timed),
        "speedup_range": [min(each), max(each)],
        "by_category": {
            category: speedup([t for t in timed if t.category == category])
            for category in dict.fromkeys(t.category for t in timed)
        },
        "tokens_per_pass": sum(len(run.tokens) - 1 for run in runs) / passes if passes else None,
        "prompt_tokens_per_second": sum(t.prompt_tokens for t in timed)
        / sum(run.prefill_seconds for run in runs),
        "replies": len(ran),
        "changed_replies": sum(t.runs[key].tokens != t.runs[engine, "plain"].tokens for t in ran),
        "prompts": by_prompt,
        "by_depth": sum(
            (run.depths for run in runs if isinstance(run, DraftedRun)), Depths()
        ).rows(),
    }


def run_benchmark(args: Namespace) -> list[dict[str, Any]]:
    workload = read_workload(args.data, args.per_category)
    sources = [file.text for file in read_files(args.draft_from)]
    args = Namespace(**vars(args), sources=sources)  # for the engines
    folder = locate_any(args.model)
    tokenizer = Tokenizer(folder)
    prompts = [(category, tokenizer.encode_chat([text])) for category, text in workload]
    shortest = min((ids for _, ids in prompts), key=len)
    peers = [] if args.peers is None else args.peers or list(ENGINES)[1:]

    with ExitStack() as stack:
        workers = {}
        jobs = []
        for engine in ["ours", *peers]:
            workers[engine] = stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
            try:
                names = workers[engine].submit(_load, engine, folder, args, shortest).result()
                jobs += [(engine, name) for name in names]
            except Exception as error:  # the engine is not installed, or cannot read this model
                if engine == "ours":
                    raise
                note(f"Leaving out {engine}: {error}")

        trials = []
        peaks = {}
        shuffler = random.Random(0)
        for i, (category, ids) in enumerate(prompts * args.repeats, 1):
            note(f"Prompt {i} of {len(prompts) * args.repeats}: {category}")
            trials.append(trial := Trial((i - 1) % len(prompts) + 1, category, len(ids), {}))
            for engine, name in shuffler.sample(jobs, len(jobs)):
                # Without a GPU, mlx-lm would take minutes to read each longer prompt.
                if engine != "mlx-lm" or has_gpu() or ids is shortest:
                    job = workers[engine].submit(_run, engine, name, ids, args.max_tokens)
                    trial.runs[engine, name], peaks[engine] = job.result()
    rows = list(filter(None, (summarise(trials, engine, name) for engine, name in jobs)))
    for row in rows:
        row["peak_memory_bytes"] = peaks[row["engine"]]
        for key, wanted in (("prompts", args.per_prompt), ("by_depth", args.by_depth)):
            if not wanted:
                del row[key]
    return rows
