"""Prompt lookup decoding for MLX. These names are the public API; all others may change.

Each is imported when it is first used, so that `--help` does not wait for MLX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from prompt_lookup import checkout

if TYPE_CHECKING:
    from prompt_lookup.batch.generate import generate as generate
    from prompt_lookup.batch.generate import generate_many as generate_many
    from prompt_lookup.chat.grammars.grammar import Grammar as Grammar
    from prompt_lookup.chat.tokenizer import Tokenizer as Tokenizer
    from prompt_lookup.core.errors import ContextFullError as ContextFullError
    from prompt_lookup.core.errors import InputError as InputError
    from prompt_lookup.core.sampling import Sampler as Sampler
    from prompt_lookup.core.target import Target as Target
    from prompt_lookup.decoder import Draft as Draft
    from prompt_lookup.decoder import Drafter as Drafter
    from prompt_lookup.decoder import PromptLookup as PromptLookup
    from prompt_lookup.decoder import Step as Step
    from prompt_lookup.drafters.auto import AutoDrafter as AutoDrafter
    from prompt_lookup.drafters.budget import Budget as Budget
    from prompt_lookup.drafters.index import NgramIndex as NgramIndex
    from prompt_lookup.drafters.ngram import NgramDrafter as NgramDrafter
    from prompt_lookup.drafters.small_model import ModelDrafter as ModelDrafter
    from prompt_lookup.drafters.stored.memory import load_memory as load_memory
    from prompt_lookup.drafters.stored.prior import load_prior as load_prior
    from prompt_lookup.engine.text import Piece as Piece
    from prompt_lookup.engine.text import stream_text as stream_text
    from prompt_lookup.extensions.decoder import ExtendedDecoder
    from prompt_lookup.extensions.hidden_states import HiddenStateDrafter as HiddenStateDrafter
    from prompt_lookup.runners.load import from_mlx_lm as from_mlx_lm
    from prompt_lookup.runners.load import load as load
    from prompt_lookup.runners.load import load_draft_model as load_draft_model

    PromptLookupDecoder = ExtendedDecoder

__version__ = "0.3.0"

checkout.use_top_level_files()

_HOMES = {
    "AutoDrafter": "drafters.auto",
    "Budget": "drafters.budget",
    "ContextFullError": "core.errors",
    "Draft": "decoder",
    "Drafter": "decoder",
    "Grammar": "chat.grammars.grammar",
    "HiddenStateDrafter": "extensions.hidden_states",
    "InputError": "core.errors",
    "ModelDrafter": "drafters.small_model",
    "NgramDrafter": "drafters.ngram",
    "NgramIndex": "drafters.index",
    "Piece": "engine.text",
    "PromptLookup": "decoder",
    "PromptLookupDecoder": "extensions.decoder:ExtendedDecoder",
    "Sampler": "core.sampling",
    "Step": "decoder",
    "Target": "core.target",
    "Tokenizer": "chat.tokenizer",
    "from_mlx_lm": "runners.load",
    "generate": "batch.generate",
    "generate_many": "batch.generate",
    "load": "runners.load",
    "load_draft_model": "runners.load",
    "load_memory": "drafters.stored.memory",
    "load_prior": "drafters.stored.prior",
    "stream_text": "engine.text",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, _, attribute = _HOMES[name].partition(":")
    return getattr(import_module(f"{__name__}.{module}"), attribute or name)


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]
