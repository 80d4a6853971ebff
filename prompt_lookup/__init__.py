"""Prompt lookup decoding for MLX. These names are the public API; all others may change.

Each is imported when it is first used, so that `--help` does not wait for MLX.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prompt_lookup.adapter import from_mlx_lm as from_mlx_lm
    from prompt_lookup.batching.many import generate_many as generate_many
    from prompt_lookup.decoder import PromptLookup as PromptLookup
    from prompt_lookup.decoder import PromptLookupDecoder as PromptLookupDecoder
    from prompt_lookup.draft import Draft as Draft
    from prompt_lookup.draft import Drafter as Drafter
    from prompt_lookup.draft import Step as Step
    from prompt_lookup.drafters.auto import AutoDrafter as AutoDrafter
    from prompt_lookup.drafters.budget import Budget as Budget
    from prompt_lookup.drafters.index import NgramIndex as NgramIndex
    from prompt_lookup.drafters.ngram import NgramDrafter as NgramDrafter
    from prompt_lookup.drafters.small_model import ModelDrafter as ModelDrafter
    from prompt_lookup.errors import ContextFullError as ContextFullError
    from prompt_lookup.errors import InputError as InputError
    from prompt_lookup.grammar import Grammar as Grammar
    from prompt_lookup.loading.checkpoint import load as load
    from prompt_lookup.sampling import Sampler as Sampler
    from prompt_lookup.storage.learnt import load_prior as load_prior
    from prompt_lookup.storage.remembered import load_memory as load_memory
    from prompt_lookup.target import Target as Target
    from prompt_lookup.text import Piece as Piece
    from prompt_lookup.text import stream_text as stream_text
    from prompt_lookup.tokenizing.tokenizer import Tokenizer as Tokenizer

__version__ = "0.2.0"

_HOMES = {
    "AutoDrafter": "drafters.auto",
    "Budget": "drafters.budget",
    "ContextFullError": "errors",
    "Draft": "draft",
    "Drafter": "draft",
    "Grammar": "grammar",
    "InputError": "errors",
    "ModelDrafter": "drafters.small_model",
    "NgramDrafter": "drafters.ngram",
    "NgramIndex": "drafters.index",
    "Piece": "text",
    "PromptLookup": "decoder",
    "PromptLookupDecoder": "decoder",
    "Sampler": "sampling",
    "Step": "draft",
    "Target": "target",
    "Tokenizer": "tokenizing.tokenizer",
    "from_mlx_lm": "adapter",
    "generate_many": "batching.many",
    "load": "loading.checkpoint",
    "load_memory": "storage.remembered",
    "load_prior": "storage.learnt",
    "stream_text": "text",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]
