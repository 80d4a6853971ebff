"""What a cache may offer beyond target.py's `Cache`, and what we do for one that does not."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Protocol, runtime_checkable

import mlx.core as mx

from prompt_lookup.core.target import Cache, Target


@runtime_checkable
class CopiesPrefix(Protocol):
    def prefix(self, length: int, room: int) -> Cache:
        """A copy of only the first tokens, with room for a prompt of `room`."""


@runtime_checkable
class Storable(Cache, Protocol):
    def export(self, start: int, end: int) -> list[mx.array]:
        """The arrays for those tokens, to be stored on disk."""

    def restore(self, arrays: list[mx.array], n_tokens: int) -> None:
        """Add what `export` gave."""


@runtime_checkable
class Forgetful(Protocol):
    """A recurrent or sliding layer cannot go back to every length."""

    def nearest(self, length: int) -> int:
        """Where `truncate(length)` would land."""


@runtime_checkable
class Checkpointed(Protocol):
    checkpoints: tuple[int, ...]  # the lengths that it can go back to

    def plan_checkpoints(self, places: Iterable[int]) -> None:
        """Save a checkpoint when the text reaches each of these lengths."""

    def hold(self, length: int) -> None:
        """Be able to go back to the end of any pass from this length on."""

    def export_checkpoint(self, length: int) -> list[mx.array]: ...

    def restore_checkpoint(self, arrays: list[mx.array]) -> None:
        """Take those up, once `restore` has reached that length."""


def nearest(cache: Cache, length: int) -> int:
    """How many of its first `length` tokens the cache can give to another prompt."""
    length = min(length, cache.offset)
    return cache.nearest(length) if isinstance(cache, Forgetful) else length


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
