"""The one interface to a model, whichever back end runs it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from prompt_lookup.decoder import Pass
from prompt_lookup.logits import Logits
from prompt_lookup.runners.shared_cache import SharedCache
from prompt_lookup.target import Cache, Target


@dataclass(frozen=True)
class Traits:
    """What the loader knows of a model. The defaults are for a `Target` of the user's own."""

    back_end: str = "a model of your own"
    identity: str = ""  # all that decides the cost of a pass; a cost curve is stored under it
    formats: str = "unknown"  # of the weights, such as "4 bits and float16"
    weight_files: frozenset[Path] = frozenset()  # empty if its caches cannot be stored
    is_bit_exact: bool = False  # a row's logits never depend on the other rows of its pass
    works_ahead: bool = False  # a pass returns at once, and the device goes on with it


class Runner:
    """A `Target`, with its traits. It is a `Target` too, and passes on any other attribute."""

    def __init__(self, target: Target, traits: Traits | None = None) -> None:
        self.target = target
        self.traits = traits or getattr(target, "traits", None) or Traits()
        self.args: Any = target.args
        self.eos_ids = target.eos_ids
        self.prefill_step = target.prefill_step
        self.takes_drafts = target.takes_drafts
        self.takes_trees = target.takes_trees
        self.shares_passes: bool = getattr(target, "shares_passes", False)

    @classmethod
    def of(cls, model: Target) -> "Runner":
        return model if isinstance(model, cls) else cls(model)

    def __getattr__(self, name: str) -> Any:
        if name == "target" or name.startswith("__"):  # as while it is being copied
            raise AttributeError(name)
        return getattr(self.target, name)

    @property
    def features(self) -> dict[str, bool]:
        """What the engine can do with this model."""
        return {
            "drafts": self.takes_drafts,
            "trees": self.takes_drafts and self.takes_trees,
            "shared_passes": self.shares_passes,
            "prompt_cache": bool(self.traits.weight_files) and hasattr(self.make_cache(), "export"),
        }

    def make_cache(self) -> Cache:
        return self.target.make_cache()

    def __call__(self, tokens: Sequence[int], cache: Any, *rest: Any, **named: Any) -> Any:
        return self.target(tokens, cache, *rest, **named)

    def start(self, passes: Sequence[Pass]) -> list[Logits]:
        """Run these as one pass. Several must all be drafts, and need `shares_passes`."""
        results = [passes[0].run(self)] if len(passes) == 1 else self._run_together(passes)
        for fed, logits in zip(passes, results, strict=True):
            if fed.gives_token:
                logits.start()
        return results

    def _run_together(self, passes: Sequence[Any]) -> list[Logits]:
        shared = SharedCache([fed.cache for fed in passes], [len(fed.tokens) for fed in passes])
        tokens = [token for fed in passes for token in fed.tokens]
        visible = np.zeros((len(tokens), len(tokens)), bool)
        for rows, fed in zip(shared.rows, passes, strict=True):
            visible[rows, rows] = fed.mask
        values = self(tokens, shared, np.concatenate([fed.positions for fed in passes]), visible)
        return [
            Logits(values[rows], fed.n_likeliest, fed.reads_rows)
            for rows, fed in zip(shared.rows, passes, strict=True)
        ]
