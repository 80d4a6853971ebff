"""The cache of one reply. It holds a layer from layers.py for each cache that mlx-lm would make."""

from collections.abc import Iterable, Sequence
from copy import copy
from typing import Any, TypeVar

import mlx.core as mx

from prompt_lookup.runners.mlx_lm.layers import KeyLayer, StateLayer

_MOST_CHECKPOINTS = 4
# A checkpoint is saved this many tokens before the end of each prompt. That position precedes the
# text that a chat template adds to open the reply, which the next turn's prompt may not contain.
BEFORE_THE_END = 32
_Self = TypeVar("_Self", bound="LayerCaches")


class LayerCaches:
    """The caches of all layers.

    It can be truncated to any length if every layer keeps all tokens.
    """

    def __init__(self, layers: Sequence[KeyLayer | StateLayer]) -> None:
        self.layers: list[Any] = list(layers)
        self.offset = self.reserved = 0
        self._kept_early = 0
        self.is_in_prefill = False  # the adapter sets this for each pass

    @property
    def _whole(self) -> list[KeyLayer]:
        return [x for x in self.layers if isinstance(x, KeyLayer) and not x.window]

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for layer in self.layers for x in layer.arrays)

    def reserve(self, length: int) -> None:
        self.reserved = length
        for layer in self._whole:
            layer.reserved = length

    def splits(self, n_rows: int) -> list[int]:
        """Return the row counts after which the next pass must save a recurrent state."""
        return []

    def keep(self, rows: Sequence[int]) -> None:
        self._commit(rows[: len(rows) - self._kept_early])
        self._kept_early = 0
        if self.is_in_prefill:
            mx.eval([layer.arrays for layer in self.layers])

    def keep_early(self, n: int) -> None:
        """Commit the first `n` rows of a prompt chunk.

        The later call of `keep` includes them too.
        """
        self._commit(range(n))
        self._kept_early = n
        mx.async_eval([layer.arrays for layer in self.layers])

    def _commit(self, rows: Sequence[int]) -> None:
        start = self.offset
        for layer in self.layers:
            layer.keep(rows)
        self.offset += len(rows)
        if self.is_in_prefill:
            self._after_a_chunk(start)
        if start // 256 != self.offset // 256:
            mx.clear_cache()  # MLX pools freed buffers, which become too small as the text grows

    def _after_a_chunk(self, start: int) -> None:
        for layer in self.layers:
            layer.shrink()

    def truncate(self, length: int) -> None:
        if not 0 <= length <= self.offset:
            raise ValueError(f"cannot truncate {self.offset} cached tokens to {length}")
        for layer in self.layers:
            layer.go_back(length)
        self._kept_early = 0
        self.offset = length

    def prefix(self: _Self, length: int, room: int) -> _Self:
        twin = copy(self)
        twin.layers = [layer.copy() for layer in self.layers]
        twin.truncate(length)
        LayerCaches.reserve(twin, room)
        for layer in twin.layers:
            layer.compact()
        mx.eval([layer.arrays for layer in twin.layers])
        return twin

    def __deepcopy__(self: _Self, memo: object) -> _Self:
        return self.prefix(self.offset, self.offset)

    def export(self, start: int, end: int) -> list[mx.array]:
        return [x for layer in self._whole for x in layer.rows(start, end)]

    def restore(self, arrays: list[mx.array], n_tokens: int) -> None:
        for i, layer in enumerate(self._whole if n_tokens else ()):
            layer.update(arrays[2 * i], arrays[2 * i + 1])
            layer.keep(range(n_tokens))
        mx.eval([layer.arrays for layer in self._whole])
        self.offset += n_tokens


class CheckpointedCaches(LayerCaches):
    """The cache of a model with recurrent or sliding-window layers. core/caches.py describes the
    methods.
    """

    def __init__(self, layers: Sequence[KeyLayer | StateLayer]) -> None:
        super().__init__(layers)
        # These values are immutable, so a copy of the cache may share them.
        self.checkpoints: tuple[int, ...] = ()
        self._planned: frozenset[int] = frozenset()
        self._held = 0
        # the latest requested checkpoints, which are evicted last
        self._asked_for: tuple[int, ...] = ()

    @property
    def _limited_rewind_layers(self) -> list[Any]:
        return [x for x in self.layers if isinstance(x, StateLayer) or x.window]

    def plan_checkpoints(self, places: Iterable[int]) -> None:
        for place in places:
            # too late to save one, but an earlier prompt may have left one nearby
            if place < self.offset:
                near = [p for p in self.checkpoints if place - 2 * BEFORE_THE_END <= p <= place]
                place = max(near, default=place)
            others = [other for other in self._asked_for if other != place]
            self._asked_for = (*others, place)[1 - _MOST_CHECKPOINTS :]
            self._plan(place)

    def _plan(self, place: int) -> None:
        if place > self.offset:
            self._planned |= {place}
        elif place == self.offset > 0 and place not in self.checkpoints:
            self._save(place)

    def reserve(self, length: int) -> None:
        super().reserve(length)
        self._planned = frozenset(place for place in self._planned if place > self.offset)
        place = max(length - BEFORE_THE_END, self.offset)
        known = [*self.checkpoints, *self._planned, 0]
        if not any(length - 2 * BEFORE_THE_END <= other <= place for other in known):
            self._plan(place)

    def hold(self, length: int) -> None:
        self._held = length
        for layer in self.layers:
            layer.held = length

    def splits(self, n_rows: int) -> list[int]:
        places = {*self._planned, self._held}
        return sorted(p - self.offset for p in places if 0 < p - self.offset < n_rows)

    def _after_a_chunk(self, start: int) -> None:
        for place in sorted(p for p in self._planned if start < p <= self.offset):
            self._save(place)
        super()._after_a_chunk(start)

    def _save(self, place: int) -> None:
        for layer in self.layers:
            layer.save(place)
        self.checkpoints = (*self.checkpoints, place)
        if len(self.checkpoints) > _MOST_CHECKPOINTS:
            self._forget(min(self.checkpoints[:-1], key=lambda old: old in self._asked_for))

    def _forget(self, place: int) -> None:
        for layer in self.layers:
            layer.forget(place)
        self.checkpoints = tuple(other for other in self.checkpoints if other != place)

    def nearest(self, length: int) -> int:
        layers = self._limited_rewind_layers
        trail = [p for layer in layers if isinstance(layer, StateLayer) for p in layer.places()]
        places = {p for p in (length, *self.checkpoints, *trail) if p <= length}
        return max((p for p in places if all(x.can_reach(p) for x in layers)), default=0)

    def truncate(self, length: int) -> None:
        super().truncate(self.nearest(length) if 0 <= length <= self.offset else length)
        for place in [place for place in self.checkpoints if place > self.offset]:
            self._forget(place)
        # If no checkpoint was close to `length`, plan one there for the next prompt that diverges
        # at this position.
        self._planned = frozenset([length] if length > self.offset + 2 * BEFORE_THE_END else [])

    def export_checkpoint(self, length: int) -> list[mx.array]:
        return [x for layer in self._limited_rewind_layers for x in layer.checkpoint(length)]

    def restore_checkpoint(self, arrays: list[mx.array]) -> None:
        mx.eval(arrays)
        for layer in self._limited_rewind_layers:
            size = layer.size if isinstance(layer, StateLayer) else 2
            layer.resume(self.offset, arrays[:size])
            arrays = arrays[size:]
        self._save(self.offset)
