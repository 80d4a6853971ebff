"""Run the measurements of `--report`. The result holds no name or path from this machine.

Each part gets a share of about three minutes, so a faster machine runs more rounds.
"""

import logging
from collections.abc import Iterator
from functools import partial
from itertools import count, cycle, islice
from random import Random
from time import monotonic
from typing import Any

import numpy as np

from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.core.errors import InputError
from prompt_lookup.core.runner import Runner
from prompt_lookup.core.sampling import Sampler
from prompt_lookup.core.target import Target
from prompt_lookup.decoder import Drafter, PromptLookup
from prompt_lookup.drafters.auto import AutoDrafter
from prompt_lookup.drafters.factory import DrafterFactory
from prompt_lookup.drafters.small_model import AnyDraftModel
from prompt_lookup.measuring import costs
from prompt_lookup.measuring.exactness import SIZES, Probe, check_reply, check_rows
from prompt_lookup.measuring.tasks import TASKS
from prompt_lookup.measuring.timing import Contender, Run, run_ours, speed

_LEAST_CONTEXT = 512
_SHORT = 40  # context length of the first check, in tokens
_USUAL = 256  # context length for timing passes
_LONG = 4200  # MLX switches attention kernels past 1,024 keys and past 4,096
_READING_SECONDS = 15
_COSTS_SECONDS = 20
_GAINS_SECONDS = 45
_log = logging.getLogger(__name__)


def measure(
    model: Runner,
    tokenizer: Tokenizer,
    limit: int,
    peers: dict[str, Contender],
    draft_model: AnyDraftModel | None = None,
) -> dict[str, Any]:
    """Return all the measurements.

    Replies have up to `limit` tokens, and the engines in `peers` are timed beside our drafters.
    """
    if model.args.max_position_embeddings < _LEAST_CONTEXT:
        raise InputError(f"--report needs a context of {_LEAST_CONTEXT} tokens; use a longer one")
    is_bit_exact = model.traits.is_bit_exact
    encode = tokenizer.encode_chat if tokenizer.has_chat_template else tokenizer.encode
    prompts = {task: encode(text) for task, text in TASKS.items()}
    text = tokenizer.encode("\n\n".join(TASKS.values()))
    rows = list(_check_rows(model, text, is_bit_exact))
    measured = _costs(model)
    engines = _engines(model, tokenizer, draft_model)
    runs = _time_replies(engines | peers, prompts, limit)
    drafters = [name for name in engines if name != "plain"]
    replies = list(_check_replies(model, prompts, runs, drafters, is_bit_exact))
    passed = all(check["passed"] for check in rows + replies)
    return {"passed": passed, "rows": rows, "replies": replies, **measured, "gains": _gains(runs)}


def _rounds(what: str, least: int, most: int, seconds: float) -> Iterator[int]:
    """Yield round numbers, from 0, for as long as the time allows."""
    end = monotonic() + seconds
    for number in count():
        if number >= most or (number >= least and monotonic() > end):
            return
        _log.info(f"{what}, round {number + 1}...")
        yield number


def _check_rows(model: Target, text: list[int], is_bit_exact: bool) -> Iterator[dict[str, Any]]:
    probe = Probe(model)
    n = SIZES[-1]
    most = min(_LONG, model.args.max_position_embeddings - 2 * n)
    text = list(islice(cycle(text), most + n))
    _log.info("Checking rows at a short context...")
    yield from check_rows(model, probe, text[: _SHORT + n], is_bit_exact)

    _log.info("Checking rows at a long context...")
    end = monotonic() + _READING_SECONDS
    for length in [*range(_USUAL, most, _USUAL), most]:
        probe.before(text[:length])
        if monotonic() > end:
            break
    yield from check_rows(model, probe, text[: length + n], is_bit_exact)


def _costs(model: Target) -> dict[str, Any]:
    shapes = ["tree", "chain"] if model.takes_trees else ["chain"]
    if not model.takes_drafts:
        return {"pass_ms": None, "cost_curves": {}}
    timings = costs.time_passes(model, _USUAL, shapes)
    rounds = [next(timings) for _ in _rounds("Timing passes", 2, 6, _COSTS_SECONDS)][1:]
    seconds = np.median(rounds, axis=0)
    # one or two rows are always a chain
    seconds[:, :2] = np.median(np.array(rounds)[:, :, :2], axis=(0, 1))
    relative = (seconds / seconds[0, 0]).round(2)
    curves = {shape: costs.as_curve(curve) for shape, curve in zip(shapes, relative, strict=True)}
    return {"pass_ms": 1000 * float(seconds[0, 0]), "cost_curves": curves}


def _engines(
    model: Runner, tokenizer: Tokenizer, draft_model: AnyDraftModel | None
) -> dict[str, Contender]:
    """Return the engines to time, by name.

    Each reply gets a new drafter, so that it cannot copy from an earlier round.
    """

    def run(drafters: DrafterFactory, prompt: list[int], limit: int) -> Run:
        return run_ours(model, drafters.new(), Sampler(), prompt, limit)

    kinds: dict[str, Any] = {"plain": Drafter, "lookup": PromptLookup, "auto": AutoDrafter}
    factories = {name: DrafterFactory(kind, tokenizer=tokenizer) for name, kind in kinds.items()}
    if draft_model:
        with_model = DrafterFactory(tokenizer=tokenizer, draft_model=draft_model)
        factories["auto and draft model"] = with_model
    return {name: partial(run, drafters) for name, drafters in factories.items()}


_Runs = dict[tuple[str, str], list[Run]]  # by task and engine, one for each round


def _time_replies(
    engines: dict[str, Contender], prompts: dict[str, list[int]], limit: int
) -> _Runs:
    for engine in engines.values():  # warm up
        engine(min(prompts.values(), key=len), min(limit, 16))
    runs: _Runs = {(task, name): [] for task in prompts for name in engines}
    for number in _rounds("Timing replies", 2, 5, _GAINS_SECONDS):
        for task, prompt in prompts.items():
            for name in Random(f"{number}{task}").sample(list(engines), len(engines)):
                runs[task, name].append(engines[name](prompt, limit))
    return runs


def _check_replies(
    model: Target,
    prompts: dict[str, list[int]],
    runs: _Runs,
    drafters: list[str],
    is_bit_exact: bool,
) -> Iterator[dict[str, Any]]:
    """Yield the worst verdict of any round, for each task and drafter."""
    best_first = ["same", "near-tie", "bug"]
    for task, prompt in prompts.items():
        plain = runs[task, "plain"][0].tokens
        for name in drafters:
            replies = {tuple(run.tokens) for run in runs[task, name]}
            verdicts = [check_reply(model, prompt, plain, list(reply)) for reply in replies]
            worst = max(verdicts, key=lambda found: best_first.index(found["verdict"]))
            passed = worst["verdict"] in best_first[: 1 if is_bit_exact else 2]
            yield {"task": task, "drafter": name, **worst, "passed": passed}


def _gains(runs: _Runs) -> list[dict[str, Any]]:
    """Return the speed of each engine on each task.

    Replies that end at their first token have no decoding speed, and are left out.
    """
    gains = []
    for (task, name), each in runs.items():
        pairs = list(zip(each, runs[task, "plain"], strict=True))
        if any(len(run.tokens) <= 1 for pair in pairs for run in pair):
            continue
        gain = {"task": task, "engine": name, "tokens_per_second": speed(each)}
        gain["speedups"] = [speed([run]) / speed([plain]) for run, plain in pairs]
        gain |= dict.fromkeys(("tokens_per_pass", "host_ms", "host_share"))
        if passes := sum(run.passes or 0 for run in each):  # a peer may not count them
            host_seconds = sum(run.host_seconds for run in each)
            gain["tokens_per_pass"] = sum(len(run.tokens) - 1 for run in each) / passes
            gain["host_ms"] = 1000 * host_seconds / passes
            gain["host_share"] = host_seconds / sum(run.decode_seconds for run in each)
        gains.append(gain)
    return gains
