"""What a cache may offer beyond target.py's `Cache`, and what we do for one that does not.

prefix(length, room)        a copy of only the first tokens, with room for a prompt of `room`
export(start, end)          the arrays for those tokens, to be stored on disk
restore(arrays, n_tokens)   add what `export` gave

A recurrent or sliding layer forgets, so it can go back only to a checkpoint. Such a cache also has:

nearest(length)             where `truncate(length)` would land
plan_checkpoints(places)    save a checkpoint when the text reaches each of these lengths
hold(length)                be able to go back to the end of any pass from this length on
checkpoints                 the lengths at which it has one
export_checkpoint(length)   its arrays
restore_checkpoint(arrays)  take those up, once `restore` has reached that length
"""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any

import mlx.core as mx

from prompt_lookup.core.target import Cache, Target
from prompt_lookup.model import KVCache


def nearest(cache: Any, length: int) -> int:
    """How many of its first `length` tokens the cache can give to another prompt."""
    length = min(length, cache.offset)
    return cache.nearest(length) if hasattr(cache, "nearest") else length


def checkpoints_of(cache: Any) -> tuple[int, ...]:
    return getattr(cache, "checkpoints", ())


def copy_of_prefix(cache: Any, model: Target, length: int, room: int) -> Cache:
    if hasattr(cache, "prefix"):
        return cache.prefix(length, room)
    copy = deepcopy(cache, {id(model): model})
    copy.truncate(length)
    return copy


def plan_checkpoints(cache: Any, places: Iterable[int]) -> None:
    if hasattr(cache, "plan_checkpoints"):
        cache.plan_checkpoints(places)


class PortableKVCache(KVCache):
    """model.py's cache, with the methods that only the engine needs."""

    def prefix(self, length: int, room: int) -> "PortableKVCache":
        copy = PortableKVCache(len(self.stored))
        copy.reserve(room)
        if length:
            copy.restore(self.export(0, length), length)
        return copy

    def export(self, start: int, end: int) -> list[mx.array]:
        """For each layer, its keys and then its values, in the form that `update` takes."""
        for layer in range(len(self.stored)):
            self.close_gaps(layer)
        return [x[0, :, start:end].swapaxes(0, 1) for layer in self.stored for x in layer]

    def restore(self, arrays: list[mx.array], n_tokens: int) -> None:
        for layer in range(len(self.stored)):
            self.update(layer, arrays[2 * layer], arrays[2 * layer + 1])
        self.keep(range(n_tokens))
