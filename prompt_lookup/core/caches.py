"""Optional methods of a cache, beyond target.py's `Cache`, and the defaults for a cache without
them.
"""

from collections.abc import Iterable
from copy import deepcopy
from typing import Protocol, runtime_checkable

import mlx.core as mx

from prompt_lookup.core.target import Cache, Target


@runtime_checkable
class CopiesPrefix(Protocol):
    def prefix(self, length: int, room: int) -> Cache:
        """Return a copy of the first `length` tokens, with room for a prompt of `room` tokens."""


@runtime_checkable
class Storable(Cache, Protocol):
    def export(self, start: int, end: int) -> list[mx.array]:
        """Return the arrays for these tokens, to be stored on disk."""

    def restore(self, arrays: list[mx.array], n_tokens: int) -> None:
        """Append tokens from the arrays that `export` returned."""


@runtime_checkable
class LimitedRewind(Protocol):
    """A cache with recurrent or sliding layers, which cannot be rewound to every length."""

    def nearest(self, length: int) -> int:
        """Return the length that `truncate(length)` would actually leave."""


@runtime_checkable
class Checkpointed(Protocol):
    checkpoints: tuple[int, ...]  # the lengths to which the cache can be rewound

    def plan_checkpoints(self, places: Iterable[int]) -> None:
        """Save a checkpoint when the text reaches each of these lengths."""

    def hold(self, length: int) -> None:
        """Make it possible to rewind to the end of any pass, from this length on."""

    def export_checkpoint(self, length: int) -> list[mx.array]: ...

    def restore_checkpoint(self, arrays: list[mx.array]) -> None:
        """Load an exported checkpoint, after `restore` has reached its length."""


def nearest(cache: Cache, length: int) -> int:
    """Return how many of the cache's first `length` tokens another prompt can reuse."""
    length = min(length, cache.offset)
    return cache.nearest(length) if isinstance(cache, LimitedRewind) else length


def checkpoints_of(cache: Cache) -> tuple[int, ...]:
    return cache.checkpoints if isinstance(cache, Checkpointed) else ()


def copy_of_prefix(cache: Cache, model: Target, length: int, room: int) -> Cache:
    if isinstance(cache, CopiesPrefix):
        return cache.prefix(length, room)
    copy = deepcopy(cache, {id(model): model})
    copy.truncate(length)
    return copy


def plan_checkpoints(cache: Cache, places: Iterable[int]) -> None:
    if isinstance(cache, Checkpointed):
        cache.plan_checkpoints(places)
