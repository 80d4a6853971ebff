"""Build the drafter, the prompt cache and the engine that the flags describe."""

from collections.abc import Sequence
from pathlib import Path

from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.cli.command import at_end, on_idle
from prompt_lookup.cli.drafting import source_ids
from prompt_lookup.cli.inputs import Inputs
from prompt_lookup.cli.remembering import open_memory
from prompt_lookup.cli.settings import BatchSettings, DecodingSettings, ServeSettings
from prompt_lookup.cli.stderr import note_later
from prompt_lookup.core.runner import Runner
from prompt_lookup.decoder import Drafter
from prompt_lookup.drafters.factory import DrafterFactory, named_arguments
from prompt_lookup.engine.engine import Engine
from prompt_lookup.engine.prefix_cache import PrefixCache
from prompt_lookup.engine.prompt_store import PromptStore, StoredLastCache
from prompt_lookup.extensions.last_cache import LastCache
from prompt_lookup.runners.load import load_draft_model


def drafter(args: DecodingSettings, given: Inputs, model: Runner, tokenizer: Tokenizer) -> Drafter:
    return _drafting(args, given, model, tokenizer).new()


def prompt_cache(
    args: DecodingSettings, model: Runner, checkpoints: Sequence[int] = ()
) -> LastCache:
    """Return a decoder's prompt cache.

    It is saved between a chat's replies, and when the command ends for any reason.
    """
    if not (store := _prompt_store(args, model)):
        return LastCache()
    last_cache = StoredLastCache(store)
    last_cache.checkpoints = checkpoints
    at_end.callback(last_cache.save)
    on_idle.append(last_cache.save)
    return last_cache


def engine(
    args: BatchSettings | ServeSettings, given: Inputs, model: Runner, tokenizer: Tokenizer
) -> Engine:
    drafters = _drafting(args, given, model, tokenizer)
    limit = int(1e9 * args.cache_memory)
    prefix_cache = PrefixCache(limit, _prompt_store(args, model), has_one_user=args.mode == "batch")
    return Engine(model, tokenizer, drafters, args.parallel, prefix_cache)


def _drafting(
    args: DecodingSettings, given: Inputs, model: Runner, tokenizer: Tokenizer
) -> DrafterFactory:
    kind, options = given.drafter
    draft_model = None
    if args.draft_model:
        draft_model = load_draft_model(args.draft_model, tokenizer, args.dtype, args.pure_mlx)
    return DrafterFactory(
        kind,
        options | named_arguments(kind, model, tokenizer),
        tokenizer=None if args.no_prior else tokenizer,
        memory=open_memory(args.remember, tokenizer),
        draft_model=draft_model,
        sources=[source_ids(text, tokenizer) for text in given.sources],
        identity=model.traits.identity,
    )


def _prompt_store(args: DecodingSettings, model: Runner) -> PromptStore | None:
    if not args.prompt_cache:
        return None
    if not model.features["prompt_cache"]:
        note_later("This model's cache cannot be stored, so --prompt-cache has no effect.")
        return None
    store = PromptStore(
        Path(args.prompt_cache).expanduser(),
        int(1e9 * args.prompt_cache_size),
        model,
        args.deciding(only_the_cache=True),
    )
    at_end.callback(store.close)
    return store
