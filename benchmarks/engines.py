"""This decoder and its peers behind one interface. Each decodes from the same token ids.

Each engine is a function that loads a model and returns its settings by name, with plain decoding
first.
"""

import time
from argparse import Namespace
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.gguf_file import write_gguf
from benchmarks.llama_server import llama_server
from benchmarks.records import Depths
from prompt_lookup import (
    Budget,
    Drafter,
    ModelDrafter,
    Sampler,
    Tokenizer,
    load,
)
from prompt_lookup.cli.drafting import find_drafter, source_ids
from prompt_lookup.drafters.factory import DrafterFactory, named_arguments
from prompt_lookup.loading.checkpoint import eos_ids
from prompt_lookup.measuring.timing import Contender, Run, load_mlx_lm, run_ours, timed
from prompt_lookup.runners.load import load_draft_model
from prompt_lookup.system.machine import has_gpu, threads

_LOOKUP_SIZES = (2, 4, 10)  # tried for each peer, to find its best


@dataclass(frozen=True)
class DraftedRun(Run):
    depths: Depths = field(default_factory=Depths)


def ours(folder: Path, args: Namespace) -> dict[str, Contender]:
    model, tokenizer = load(folder, args.dtype, args.pure_mlx)

    sampler = Sampler(args.temp, seed=args.seed)
    sources = [source_ids(text, tokenizer) for text in args.sources]

    def setting(kind: Any, options: dict[str, Any], small: Any = None) -> Contender:
        options = options | named_arguments(kind, model, tokenizer)
        encoder = None if args.no_prior else tokenizer
        drafters = DrafterFactory(
            kind, options, tokenizer=encoder, draft_model=small, sources=sources
        )

        def run(prompt: list[int], limit: int) -> Run:
            # Only the cost curve carries over, as it does from one run of main.py to the next.
            if learned := drafters.options.get("budget"):
                drafters.options["budget"] = Budget()
                drafters.options["budget"].resume(learned.belief())
            depths = Depths()
            run = run_ours(model, drafters.new(), sampler, prompt, limit, depths.count)
            return DraftedRun(**vars(run), depths=depths)

        return run

    settings = {"plain": setting(Drafter, {})}
    for name in (name for name in args.drafters if name != "model" or not args.draft_model):
        settings[name] = setting(*find_drafter(name, vars(args)))
    if args.draft_model:
        small = load_draft_model(args.draft_model, tokenizer, args.dtype, args.pure_mlx)
        settings["draft model"] = setting(ModelDrafter, {"n_draft": args.n_draft}, small)
        settings["auto and draft model"] = setting(*find_drafter("auto", vars(args)), small)
    return settings


def mlx_lm(folder: Path, args: Namespace) -> dict[str, Contender]:
    return {"plain": load_mlx_lm(folder, args.dtype)}


def transformers(folder: Path, args: Namespace) -> dict[str, Contender]:
    import torch
    from transformers import AutoModelForCausalLM, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = accelerator if has_gpu() and accelerator else "cpu"
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=args.dtype or "auto")
    model.to(device)
    stops = sorted(eos_ids(folder, Tokenizer(folder)))
    ends: list[float] = []  # the time at which each pass ended

    def clock(_module: object, _inputs: object, output: Any) -> None:
        output.logits[0, -1, 0].item()  # wait for the device
        ends.append(time.perf_counter())

    model.register_forward_hook(clock)

    def run(n_draft: int | None, prompt: list[int], limit: int) -> Run:
        ends.clear()
        began = time.perf_counter()
        output = model.generate(
            torch.tensor([prompt], device=device),
            do_sample=False,
            repetition_penalty=1.0,
            max_new_tokens=limit,
            eos_token_id=stops,
            prompt_lookup_num_tokens=n_draft,
        )
        tokens = output[0, len(prompt) :].tolist()[:limit]
        return Run(tokens, ends[0] - began, time.perf_counter() - ends[0], len(ends) - 1)

    return {"plain": partial(run, None)} | {f"lookup {n}": partial(run, n) for n in _LOOKUP_SIZES}


def llama_cpp(folder: Path, args: Namespace) -> dict[str, Contender]:
    from llama_cpp import Llama
    from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

    stops = eos_ids(folder, Tokenizer(folder))
    temporary = TemporaryDirectory()
    write_gguf(folder, args.dtype, Path(temporary.name, "model.gguf"))

    def run(n_draft: int | None, prompt: list[int], limit: int) -> Run:
        model = Llama(
            str(Path(temporary.name, "model.gguf")),
            n_ctx=len(prompt) + limit + 16,
            n_gpu_layers=-1,
            n_threads=None if has_gpu() else threads(),  # its default leaves half the cores idle
            draft_model=LlamaPromptLookupDecoding(num_pred_tokens=n_draft) if n_draft else None,
            logits_all=bool(n_draft),  # its lookup fails on long prompts without this
            verbose=False,
        )
        model.eval(prompt[:2])  # page the weights in
        model.reset()
        return timed(model.generate(prompt, temp=0, repeat_penalty=1.0), limit, stops)

    return {"plain": partial(run, None)} | {f"lookup {n}": partial(run, n) for n in _LOOKUP_SIZES}


ENGINES = {
    "ours": ours,
    "mlx-lm": mlx_lm,
    "transformers": transformers,
    "llama.cpp": llama_cpp,
    "llama-server": llama_server,
}
