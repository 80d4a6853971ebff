"""Prompt lookup decoding for MLX. These names are the public API; all others may change.

Each is imported when it is first used, so that `--help` does not wait for MLX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prompt_lookup.batch.generate import generate as generate
    from prompt_lookup.batch.generate import generate_many as generate_many
    from prompt_lookup.chat.grammars.grammar import Grammar as Grammar
    from prompt_lookup.chat.tokenizer import Tokenizer as Tokenizer
    from prompt_lookup.core.drafter import Draft as Draft
    from prompt_lookup.core.drafter import Drafter as Drafter
    from prompt_lookup.core.drafter import Step as Step
    from prompt_lookup.core.errors import ContextFullError as ContextFullError
    from prompt_lookup.core.errors import InputError as InputError
    from prompt_lookup.core.ngrams import NgramIndex as NgramIndex
    from prompt_lookup.core.sampling import Sampler as Sampler
    from prompt_lookup.core.target import Target as Target
    from prompt_lookup.decoder import PromptLookup as PromptLookup
    from prompt_lookup.decoder import PromptLookupDecoder as PromptLookupDecoder
    from prompt_lookup.drafters.auto import AutoDrafter as AutoDrafter
    from prompt_lookup.drafters.budget import Budget as Budget
    from prompt_lookup.drafters.ngram import NgramDrafter as NgramDrafter
    from prompt_lookup.drafters.small_model import ModelDrafter as ModelDrafter
    from prompt_lookup.drafters.stored.memory import load_memory as load_memory
    from prompt_lookup.drafters.stored.prior import load_prior as load_prior
    from prompt_lookup.engine.text import Piece as Piece
    from prompt_lookup.engine.text import stream_text as stream_text
    from prompt_lookup.runners.load import from_mlx_lm as from_mlx_lm
    from prompt_lookup.runners.load import load as load

__version__ = "0.2.0"

_HOMES = {
    "AutoDrafter": "drafters.auto",
    "Budget": "drafters.budget",
    "ContextFullError": "core.errors",
    "Draft": "core.drafter",
    "Drafter": "core.drafter",
    "Grammar": "chat.grammars.grammar",
    "InputError": "core.errors",
    "ModelDrafter": "drafters.small_model",
    "NgramDrafter": "drafters.ngram",
    "NgramIndex": "core.ngrams",
    "Piece": "engine.text",
    "PromptLookup": "decoder",
    "PromptLookupDecoder": "decoder",
    "Sampler": "core.sampling",
    "Step": "core.drafter",
    "Target": "core.target",
    "Tokenizer": "chat.tokenizer",
    "from_mlx_lm": "runners.load",
    "generate": "batch.generate",
    "generate_many": "batch.generate",
    "load": "runners.load",
    "load_memory": "drafters.stored.memory",
    "load_prior": "drafters.stored.prior",
    "stream_text": "engine.text",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]
