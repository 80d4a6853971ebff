"""Choose which features a model gets, and check at load time that they preserve its logits.

known.py lists the models that get our caches and hooks. As a second guard, each feature is tried on
a few rows and compared with mlx-lm's plain decoding. A feature that gives wrong logits or raises an
error is turned off, and the user sees one note.
"""

import logging
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

from prompt_lookup.core.caches import Checkpointed, Storable, copy_of_prefix, plan_checkpoints
from prompt_lookup.core.logits import to_numpy
from prompt_lookup.core.target import Cache, Target
from prompt_lookup.decoder import Draft, tree_depths, tree_mask
from prompt_lookup.runners.mlx_lm import known
from prompt_lookup.runners.mlx_lm.adapter import Adapter
from prompt_lookup.runners.mlx_lm.plain import ChainAdapter, ModelSizes, PlainAdapter, can_trim
from prompt_lookup.runners.shared_cache import Rows, run_together

_LENGTH = 8  # tokens in the test text
_PROMPT = 4  # tokens that are prefilled
_CHECKPOINT = 2  # a checkpoint is saved after this many tokens
# How far rounding may move a row of logits, as a fraction of their spread. The tolerance is raised
# for a model whose own rounding error is larger.
_ROUNDING = {mx.bfloat16: 0.06, mx.float16: 0.015, mx.float32: 0.002}
_ONE_ROW = 8  # a single row may exceed the tolerance by this factor
_FAR = 100_000  # a position large enough to trigger any position-dependent scaling
_Tried = TypeVar("_Tried")
_log = logging.getLogger(__name__)


def best_adapter(model: Any, eos_ids: frozenset[int], args: ModelSizes) -> Adapter | PlainAdapter:
    plain = PlainAdapter(model, eos_ids, args)
    if known.rope_depends_on_pass_length(model):
        return _warn_of_plain_decoding(
            plain, "its rotary embedding depends on the length of a pass"
        )
    if layer := known.untested_layer(model):
        return _without_hooks(plain, f"its {layer} is not a layer that we have tested")
    check = _Check(plain)
    try:
        adapter = Adapter(model, eos_ids, args)
        check.chains(adapter)
    except Exception as error:
        return _without_hooks(plain, _cause(error))

    lacks = {}
    if adapter.takes_trees and (cause := _failure(check.trees, adapter)):
        adapter.takes_trees = False
        lacks["trees of guesses"] = cause
    if cause := _failure(check.sharing, adapter):
        adapter.shares_passes = False
        lacks["shared passes"] = cause
    adapter.false_offset = None
    if lacks:
        _log.warning(f"This model gets no {' or '.join(lacks)}, because {[*lacks.values()][0]}.")
    return adapter


def _without_hooks(plain: PlainAdapter, cause: str) -> PlainAdapter:
    chains = ChainAdapter(plain.inner, plain.eos_ids, plain.args)
    if not can_trim(plain.make_cache().layers) or _failure(_Check(plain).chains, chains):
        return _warn_of_plain_decoding(plain, cause)
    _log.warning(f"This model gets no trees of guesses or shared passes, because {cause}.")
    return chains


def _warn_of_plain_decoding(plain: PlainAdapter, cause: str) -> PlainAdapter:
    _log.warning(f"This model is decoded plainly, with no guesses, because {cause}.")
    return plain


def _failure(attempt: Callable[[_Tried], None], adapter: _Tried) -> str:
    try:
        attempt(adapter)
    except Exception as error:
        return _cause(error)
    return ""


def _cause(error: Exception) -> str:
    # running out of memory does not mean that the feature is wrong
    if isinstance(error, MemoryError):
        raise error
    cause = str(error).partition("\n")[0][:120].rstrip(".")
    return cause if cause.startswith("its ") else f"a check raised {type(error).__name__}: {cause}"


class _Check:
    def __init__(self, plain: PlainAdapter) -> None:
        size = plain.args.vocab_size
        self._text = [(1000 + 397 * i) % size for i in range(_LENGTH)]
        self._wrong = (self._text[0] + 1) % size
        self._far = max(min(_FAR, plain.args.max_position_embeddings - 2 * _LENGTH), 1)
        cache = plain.make_cache()
        rows = []
        for token in self._text:
            rows.append(plain([token], cache)[0])
            cache.keep([0])
        self._expected = to_numpy(mx.stack(rows))  # the logits after each token of the text
        # Measure the model's own rounding error with mlx-lm's pass of several rows.
        noise = np.median(self._errors(plain(self._text, plain.make_cache()), range(_LENGTH)))
        types = {x.dtype for part in plain.inner.modules() for x in part.values() if _is_array(x)}
        self._limit = max(3 * float(noise), *(_ROUNDING.get(kind, 0) for kind in types))

    def _errors(self, logits: mx.array | np.ndarray, places: Iterable[int]) -> np.ndarray:
        allowed = ~np.isneginf(self._expected[0])  # some models mask their unused tokens with -inf
        expected = self._expected[list(places)][:, allowed]
        return (to_numpy(logits)[:, allowed] - expected).std(axis=1) / (expected.std(axis=1) + 1e-9)

    def _compare(self, logits: mx.array | np.ndarray, places: Iterable[int]) -> None:
        """Raise an error if the logits differ from the expected ones by more than rounding.

        One row may differ more than the rest, because rounding can change which experts it uses.
        """
        errors = self._errors(logits, places)
        if not (
            np.quantile(errors, 0.5, method="lower") <= self._limit
            and errors.max() <= _ONE_ROW * self._limit
        ):
            raise ValueError("its logits then differ from mlx-lm's own")

    def _after_the_prompt(self, adapter: Target) -> tuple[Cache, mx.array]:
        cache = adapter.make_cache()
        plan_checkpoints(cache, [_CHECKPOINT])
        logits = adapter(self._text[:_PROMPT], cache, last_only=True)
        cache.keep(range(_PROMPT))
        return cache, logits

    def _fed(self, cache: Cache, draft: Draft) -> Rows:
        tokens = [self._text[cache.offset], *draft.tokens]
        mask = tree_mask(draft)
        return Rows(tokens, cache, cache.offset + tree_depths(mask), mask)

    def _check_continuation(self, adapter: Target, cache: Cache) -> None:
        """Check the cache by feeding the next three tokens of the text."""
        start = cache.offset
        logits = to_numpy(adapter(*self._fed(cache, Draft(self._text[start + 1 : start + 3]))))
        self._compare(logits, range(start, start + 3))

    def chains(self, adapter: Target) -> None:
        """Check chain drafts: a prefill, a rejection, and resuming from a stored checkpoint."""
        cache, last_row = self._after_the_prompt(adapter)
        logits = to_numpy(adapter(*self._fed(cache, Draft([self._wrong] * 2))))
        cache.keep([0])
        self._compare(np.concatenate([to_numpy(last_row), logits[:1]]), [_PROMPT - 1, _PROMPT])
        self._check_continuation(adapter, cache)

        restored = adapter.make_cache()
        assert isinstance(cache, Storable) and isinstance(restored, Storable)
        restored.restore(cache.export(0, _CHECKPOINT), _CHECKPOINT)
        if isinstance(cache, Checkpointed) and isinstance(restored, Checkpointed):
            restored.restore_checkpoint(cache.export_checkpoint(_CHECKPOINT))
        self._check_continuation(adapter, restored)

    def trees(self, adapter: Adapter) -> None:
        cache, _ = self._after_the_prompt(adapter)
        guesses = [self._wrong, self._wrong, *self._text[_PROMPT + 1 :]]
        fed = self._fed(cache, Draft(guesses, [0, 1, 0, 3, 4]))
        (logits,) = self._check_offset_is_unused(adapter, [fed])
        self._compare(logits[3:], range(_PROMPT + 1, _LENGTH))

    def sharing(self, adapter: Adapter) -> None:
        first, _ = self._after_the_prompt(adapter)
        second = copy_of_prefix(first, adapter, _CHECKPOINT, 0)
        passes = [
            self._fed(first, Draft([self._wrong])),
            self._fed(second, Draft(self._text[_CHECKPOINT + 1 : _CHECKPOINT + 3])),
        ]
        logits = self._check_offset_is_unused(adapter, passes)[1]
        self._compare(logits, range(_CHECKPOINT, _CHECKPOINT + 3))
        first.keep([0])
        self._check_continuation(adapter, first)

    def _check_offset_is_unused(self, adapter: Adapter, passes: list[Rows]) -> list[np.ndarray]:
        """Run the passes with a false cache offset and with the true one, and require the same
        logits.

        Only the rotary embeddings receive each row's position. A model that also derives positions
        from the offset would go wrong, perhaps only late in a long text.
        """
        results = []
        for adapter.false_offset in (self._far, None):
            results.append([to_numpy(logits) for logits in run_together(adapter, passes)])
        if not all(map(np.array_equal, *results)):
            raise ValueError("its positions come from more than a rotary embedding")
        return results[1]


def _is_array(value: object) -> bool:
    return isinstance(value, mx.array)
