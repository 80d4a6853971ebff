"""The common interface to a model, whichever back end runs it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from prompt_lookup.core.caches import Storable
from prompt_lookup.core.target import Cache, Target


@dataclass(frozen=True)
class Traits:
    """What the loader knows about a model. The defaults describe a user's own `Target`."""

    back_end: str = "a model of your own"
    identity: str = ""  # everything that affects a pass's cost; the key for stored cost curves
    formats: str = "unknown"  # the formats of the weights, such as "4 bits and float16"
    # The model's files, including an adapter's, each with its stamp from before loading.
    files: Mapping[Path, object] = field(default_factory=dict)
    is_bit_exact: bool = False  # a row's logits never depend on the other rows of its pass
    is_async: bool = False  # a pass returns at once, while the device keeps computing
    accepts_lazy_tokens: bool = False  # the model accepts a token that is still being computed
    needs_checkpoints: bool = False  # the cache can be rewound only to a checkpoint
    n_layers: int = 1


@runtime_checkable
class MayShare(Protocol):
    shares_passes: bool  # the model accepts a `SharedCache`, which holds several replies' caches


class Runner:
    """A `Target` together with its `Traits`. A `Runner` is itself a `Target`."""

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
        """The engine features that this model supports."""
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
    """Return the model as a `Runner`, with its context lowered to `length` if that is given."""
    runner = Runner.of(model)
    if length and length < runner.args.max_position_embeddings:
        runner.args = replace(runner.args, max_position_embeddings=length)
    return runner
