"""Borrow a caller's `prompt_cache` for one reply, and leave it as mlx-lm would have."""

# ruff: noqa: SLF001  (a ring buffer's order is among mlx-lm's insides)

from typing import Any
from weakref import WeakKeyDictionary

import mlx.core as mx
from mlx_lm.models import cache as caches

from prompt_lookup.runners.mlx_lm.adapter import leaves
from prompt_lookup.runners.mlx_lm.cache import CheckpointedCaches, LayerCaches
from prompt_lookup.runners.mlx_lm.plain import PREFILL_STEP

# Their cache does not say what text it holds. What we know of that only serves to guess from.
_texts: WeakKeyDictionary[Any, list[int]] = WeakKeyDictionary()


def is_usual(model: Any, theirs: list[Any]) -> bool:
    """Whether it is as the model makes its own, and so not quantized, batched or cut to a size."""

    def kinds(layers: list[Any]) -> list[Any]:
        return [(type(x), getattr(x, "max_size", 0), getattr(x, "keep", 0)) for x in leaves(layers)]

    usual = caches.make_prompt_cache(model)
    return kinds(theirs[: len(usual)]) == kinds(usual)


class CallersCache:
    """Their cache stays as it is until `update`, so an error leaves it whole."""

    def __init__(self, model: Any, draft_model: Any, theirs: list[Any], ours: LayerCaches) -> None:
        n_own = len(caches.make_prompt_cache(model))  # a draft model's layers may follow
        self._models = [(model, theirs[:n_own]), (draft_model, theirs[n_own:])]
        self._pairs = list(zip(leaves(theirs[:n_own]), ours.layers, strict=True))
        self._ours = ours
        known = _texts.get(self._pairs[0][0], [])
        offsets = [their.offset for their, _ in self._pairs if hasattr(their, "offset")]
        ours.offset = length = offsets[0] if offsets else len(known)
        self.tokens = known[:length] + [0] * (length - len(known))
        for their, layer in self._pairs:
            if type(their) is caches.ArraysCache:
                layer.resume(length, [mx.array(False) if x is None else x for x in their.cache])
            elif length:
                layer.resume(length, _last_rows(their, length - layer.oldest_seen(length)))

    def before_a_pass(self) -> None:
        """The caller may stop among the tokens of this pass, so we must be able to come back."""
        if isinstance(self._ours, CheckpointedCaches):
            self._ours.hold(self._ours.offset)

    def update(self, tokens: list[int]) -> None:
        """mlx-lm's cache holds every token that has come out, the last one too."""
        before = len(self.tokens)
        self._ours.truncate(min(self._ours.offset, len(tokens) - 1))
        length = self._ours.offset
        for their, layer in self._pairs:
            if type(their) is caches.ArraysCache:
                their.cache = list(layer.state)
            elif type(their) is caches.KVCache:
                their.update_and_fetch(*layer.rows(before, length))
            else:
                # A full ring has one row more than we keep, which the next token overwrites.
                rows = layer.rows(layer.oldest_seen(length), length)
                padding = [(0, 0), (0, 0), (int(length >= their.max_size), 0), (0, 0)]
                their.keys, their.values = (mx.pad(x, padding) for x in rows)
                their.offset = length
                their._idx = their.keys.shape[2]
        for (model, layers), start in zip(self._models, (length, before), strict=True):
            for i in range(start, len(tokens), PREFILL_STEP) if model and layers else ():
                model(mx.array([tokens[i : i + PREFILL_STEP]]), cache=layers)
                mx.eval([layer.state for layer in layers])
        _texts[self._pairs[0][0]] = tokens


def _last_rows(cache: Any, n: int) -> list[mx.array]:
    """Its last keys and values, in the order of the text."""
    if type(cache) is caches.KVCache:
        return [x[:, :, : cache.offset] for x in (cache.keys, cache.values)]
    ordered = [cache._temporal_order(x) for x in (cache.keys, cache.values)]
    return [x[:, :, x.shape[2] - n :] for x in ordered]
