"""The one interface to a model, whichever back end runs it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from prompt_lookup.core.caches import Storable
from prompt_lookup.core.target import Cache, Target


@dataclass(frozen=True)
class Traits:
    """What the loader knows of a model. The defaults are for a `Target` of the user's own."""

    back_end: str = "a model of your own"
    identity: str = ""  # all that decides the cost of a pass; a cost curve is stored under it
    formats: str = "unknown"  # of the weights, such as "4 bits and float16"
    # The files that it was loaded from, an adapter's too, each with its stamp from before that.
    files: Mapping[Path, object] = field(default_factory=dict)
    is_bit_exact: bool = False  # a row's logits never depend on the other rows of its pass
    works_ahead: bool = False  # a pass returns at once, and the device goes on with it
    runs_ahead: bool = False  # it can be fed a token that the device has yet to compute
    needs_checkpoints: bool = False  # its cache forgets, so it can go back only to a checkpoint
    n_layers: int = 1


@runtime_checkable
class MayShare(Protocol):
    shares_passes: bool  # its cache may be a `SharedCache`, which holds those of several replies


class Runner:
    """A `Target`, with its traits. It is a `Target` too."""

    def __init__(self, target: Target, traits: Traits | None = None) -> None:
        self.target = target
        self.traits = traits or Traits()
        self.args: Any = target.args  # a dataclass, of whichever library made the model
        self.eos_ids = target.eos_ids
        self.prefill_step = target.prefill_step
        self.takes_drafts = target.takes_drafts
        self.takes_trees = target.takes_trees
        self.shares_passes = isinstance(target, MayShare) and target.shares_passes

    @classmethod
    def of(cls, model: Target) -> "Runner":
        return model if isinstance(model, cls) else cls(model)

    @property
    def features(self) -> dict[str, bool]:
        """What the engine can do with this model."""
        return {
            "drafts": self.takes_drafts,
            "trees": self.takes_drafts and self.takes_trees,
            "shared_passes": self.shares_passes,
            "prompt_cache": bool(self.traits.files) and isinstance(self.make_cache(), Storable),
        }

    def make_cache(self) -> Cache:
        return self.target.make_cache()

    def __call__(self, tokens: Sequence[int], cache: Any, *rest: Any, **named: Any) -> Any:
        return self.target(tokens, cache, *rest, **named)


def with_context(model: Target, length: int | None) -> Runner:
    """The model, with its context lowered to `length` tokens if that is given."""
    runner = Runner.of(model)
    if length and length < runner.args.max_position_embeddings:
        runner.args = replace(runner.args, max_position_embeddings=length)
    return runner
