"""From the flags to a model, an engine and a request."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import prompt_lookup as pl
from prompt_lookup.cli import ranks
from prompt_lookup.cli.command import at_end, note_later
from prompt_lookup.cli.drafting import source_ids
from prompt_lookup.cli.inputs import Inputs
from prompt_lookup.cli.remembering import open_memory
from prompt_lookup.cli.settings import CACHE_GB, PARALLEL, PROMPT_CACHE_GB, Settings
from prompt_lookup.engine.drafting import Drafting
from prompt_lookup.engine.engine import Engine
from prompt_lookup.engine.prefixes import Prefixes
from prompt_lookup.engine.prompts import Prompt, chat_prompt
from prompt_lookup.engine.request import Request
from prompt_lookup.runners.load import load_draft_model
from prompt_lookup.runners.runner import Runner
from prompt_lookup.storage.prompts import PromptStore


def load(settings: Settings) -> tuple[Runner, pl.Tokenizer]:
    """`prompt_lookup.load`, with the flags that change the model."""
    if settings.distributed:
        model, tokenizer = ranks.load(settings)
    else:
        adapter = [settings.adapter_path] if settings.adapter_path else []
        model, tokenizer = pl.load(settings.model, settings.dtype, settings.pure_mlx, *adapter)
    model = Runner.of(model)
    if settings.context and settings.context < model.args.max_position_embeddings:
        model.args = replace(model.args, max_position_embeddings=settings.context)
    return model, tokenizer


def drafting(settings: Settings, given: Inputs, model: Runner, tokenizer: pl.Tokenizer) -> Drafting:
    kind, options = given.drafter
    small = None
    if settings.draft_model:
        small = load_draft_model(settings.draft_model, tokenizer, settings.dtype, settings.pure_mlx)
    return Drafting(
        kind,
        options,
        tokenizer=None if settings.no_prior else tokenizer,
        memory=open_memory(settings.remember, tokenizer),
        draft_model=small,
        sources=[source_ids(text, tokenizer) for text in given.sources],
        identity=model.traits.identity,
    )


def engine(
    settings: Settings, model: Runner, tokenizer: pl.Tokenizer, drafting: Drafting
) -> Engine:
    disk = _prompt_store(settings, model)
    if settings.mode not in ("serve", "batch"):
        return Engine(model, tokenizer, drafting, prefixes=Prefixes(None, disk))
    limit = int(1e9 * (CACHE_GB if settings.cache_memory is None else settings.cache_memory))
    return Engine(model, tokenizer, drafting, settings.parallel or PARALLEL, Prefixes(limit, disk))


def _prompt_store(settings: Settings, model: Runner) -> PromptStore | None:
    if not settings.prompt_cache:
        return None
    if not model.features["prompt_cache"]:
        note_later("This model's cache cannot be stored, so --prompt-cache has no effect.")
        return None
    size = PROMPT_CACHE_GB if settings.prompt_cache_size is None else settings.prompt_cache_size
    store = PromptStore(Path(settings.prompt_cache).expanduser(), int(1e9 * size), model)
    at_end.callback(store.close)
    return store


def prompt(settings: Settings, engine: Engine, turns: Any, prefix: str | None = None) -> Prompt:
    """In the chat template, with the flags that shape it. `prefix` begins the reply."""
    prefix = prefix or settings.prefill_response or ""
    shaping: Any = {"prefix": prefix, "options": settings.template_options}
    return chat_prompt(engine.model, engine.tokenizer, turns, settings.system, **shaping)


def request(settings: Settings, given: Inputs, engine: Engine, prompt: Prompt) -> Request:
    continues = bool(prompt.reading and prompt.reading.in_answer)
    request = Request.to(engine.model, prompt, settings.of_a_request, continues=continues)
    return request.held_to(engine.tokenizer, given.schema)
