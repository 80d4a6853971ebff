"""What main.py hands over to when the job is more than one plain prompt and its reply."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import prompt_lookup as pl
from prompt_lookup.cli import batch, chat, edit, ranks, report, serve
from prompt_lookup.cli.command import note_later
from prompt_lookup.cli.inputs import Inputs
from prompt_lookup.cli.reply import Answer
from prompt_lookup.cli.settings import CACHE_GB, PARALLEL, PROMPT_CACHE_GB, Settings


def load(settings: Settings) -> tuple[Any, pl.Tokenizer]:
    """`prompt_lookup.load`, with the flags that change the model."""
    if settings.distributed:
        model, tokenizer = ranks.load(settings)
    else:
        model, tokenizer = pl.load(settings.model, settings.dtype, settings.pure_mlx)
    if settings.context and settings.context < model.args.max_position_embeddings:
        model.args = replace(model.args, max_position_embeddings=settings.context)
    return model, tokenizer


def _prompt_store(settings: Settings, model: Any) -> Any:
    from prompt_lookup.storage.prompts import PromptStore

    if not settings.prompt_cache:
        return None
    if not getattr(model, "weight_files", None):
        note_later("This model's cache cannot be stored, so --prompt-cache has no effect.")
        return None
    size = PROMPT_CACHE_GB if settings.prompt_cache_size is None else settings.prompt_cache_size
    return PromptStore(Path(settings.prompt_cache).expanduser(), int(1e9 * size), model)


def with_prompt_cache(
    decoder: pl.PromptLookupDecoder, settings: Settings
) -> pl.PromptLookupDecoder:
    from prompt_lookup.storage.prompts import StoringDecoder

    prompts = _prompt_store(settings, decoder.model)
    return StoringDecoder(decoder, prompts) if prompts else decoder


def converse(
    settings: Settings, given: Inputs, model: pl.Target, tokenizer: pl.Tokenizer, answer: Answer
) -> int:
    """One reply after another, from one decoder."""
    job = chat.run if settings.chat else edit.run
    return job(settings, given, model, tokenizer, answer)


def answer_many(
    settings: Settings,
    given: Inputs,
    model: Any,
    tokenizer: pl.Tokenizer,
    new_drafter: Callable[[], pl.Drafter],
) -> int:
    """Independent requests, each with a drafter of its own."""
    from prompt_lookup.batching.batch import Batch
    from prompt_lookup.storage.learnt import RememberedBudget

    if settings.report:
        return report.run(settings, model, tokenizer)
    running = Batch(
        model,
        tokenizer,
        new_drafter,
        settings.parallel or PARALLEL,
        int(1e9 * (CACHE_GB if settings.cache_memory is None else settings.cache_memory)),
        lambda replies: RememberedBudget((model.identity, replies)),
        _prompt_store(settings, model),
    )
    job = serve.run if settings.serve else batch.run
    return job(settings, given, model, tokenizer, running)
