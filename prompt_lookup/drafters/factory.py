"""Creates drafters, and holds the objects that they share."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from inspect import signature
from typing import Any

from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.decoder import Drafter, PromptLookup
from prompt_lookup.drafters.auto import AutoDrafter
from prompt_lookup.drafters.budget import Budget
from prompt_lookup.drafters.index import IndexedDrafter, NgramIndex, Overlay
from prompt_lookup.drafters.memory import Memory
from prompt_lookup.drafters.ngram import NgramDrafter
from prompt_lookup.drafters.small_model import AnyDraftModel, ModelDrafter
from prompt_lookup.drafters.stored.budget import RememberedBudget
from prompt_lookup.drafters.stored.prior import load_prior

BUILT_IN = {"auto": AutoDrafter, "lookup": PromptLookup, "ngram": NgramDrafter, "none": Drafter}


def named_arguments(kind: Callable[..., Drafter], model: Any, tokenizer: Any) -> dict[str, Any]:
    """Return `model` and `tokenizer` as arguments, if the drafter's constructor names them."""
    # ModelDrafter's `model` is the draft model.
    names = () if kind is ModelDrafter else signature(kind).parameters
    available = {"model": model, "tokenizer": tokenizer}
    return {name: value for name, value in available.items() if name in names}


class DrafterFactory:
    def __init__(
        self,
        kind: Callable[..., Drafter] = AutoDrafter,
        options: Mapping[str, Any] | None = None,
        *,
        tokenizer: Tokenizer | None = None,
        memory: Memory | None = None,
        draft_model: AnyDraftModel | None = None,
        sources: Sequence[Sequence[int]] = (),
        identity: str = "",
    ) -> None:
        """Each drafter is `kind(**options)`, with `sources` to copy from.

        `auto` gets the prior if there is a `tokenizer` to encode it with. With a `memory`, it
        guesses from earlier replies. With a model's `identity`, its cost curves are kept between
        runs.
        """
        self._kind = kind
        self._identity = identity
        self._sources = sources
        self._index: Any = None  # the sources, in the form that the first drafter gave them
        self.options: dict[str, Any] = {}
        if kind is AutoDrafter:
            self.options["prior"] = load_prior(tokenizer) if tokenizer else None
            self.options |= {"budget": self.budget(), "memory": memory, "draft_model": draft_model}
        elif kind is ModelDrafter:
            self.options["model"] = draft_model
        self.options |= options or {}

    def budget(self, replies: int = 1) -> Budget:
        """Return a budget for the passes that this many replies share."""
        if not self._identity:
            return Budget(is_shared=replies > 1)
        identity = self._identity if replies == 1 else (self._identity, replies)
        return RememberedBudget(identity, is_shared=replies > 1)

    def new(self, prediction: Sequence[int] = ()) -> Drafter:
        """Return a new drafter. A `prediction` is a source that no other drafter may see."""
        drafter = self._kind(**self.options)
        if isinstance(drafter, IndexedDrafter | PromptLookup):
            self._share_sources(drafter, is_private=bool(prediction))
        else:
            for source in self._sources:
                drafter.add_source(source)
        if prediction:
            drafter.add_source(prediction)
        return drafter

    def _share_sources(self, drafter: IndexedDrafter | PromptLookup, is_private: bool) -> None:
        """The first drafter indexes the sources, and all the others read its index."""
        if self._sources:
            if self._index is None:
                for source in self._sources:
                    drafter.add_source(source)
                self._index = drafter.sources
            drafter.sources = self._index
        # `PromptLookup` needs no copy, because it replaces its array when a source is added.
        if is_private and isinstance(drafter, IndexedDrafter):
            drafter.sources = _extensible(drafter.sources)
            drafter.disable_memory()


def _extensible(index: NgramIndex) -> NgramIndex:
    """Return a copy-on-write view of an index, so that additions do not change the original."""
    twin = copy(index)
    twin.tokens = list(index.tokens)
    twin.places = Overlay(index.places)
    twin.narrowed = {}
    return twin
