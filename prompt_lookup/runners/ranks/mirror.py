"""Rank 0 decodes as usual, and its model makes the other ranks repeat each of its operations.

A message holds a pass's inputs and all changes to the caches since the last pass. So `keep`,
`truncate` and a fork need no separate exchange.
"""

import weakref
from collections import deque
from collections.abc import Sequence
from itertools import count
from math import inf
from operator import methodcaller
from time import monotonic
from typing import Any

import mlx.core as mx
import numpy as np

from prompt_lookup.model import Mistral
from prompt_lookup.runners.caches import PortableKVCache
from prompt_lookup.runners.ranks.link import Link
from prompt_lookup.runners.shared_cache import SharedCache, parts_of

_Change = tuple[str, int, object]  # the operation, the number of the cache, and the argument


class _TimedShare:
    """Runs passes on this rank's shard, with a timeout that is based on earlier passes."""

    def __init__(self, share: Mistral, link: Link) -> None:
        self._share = share
        self._link = link
        self._row_seconds = 0.0  # the slowest time per row so far

    def run(self, tokens: Sequence[int], *inputs: Any) -> mx.array:
        began = monotonic()
        allowed = 3 * len(tokens) * self._row_seconds if self._row_seconds else inf
        with self._link.in_step(allowed):
            mx.eval(logits := self._share(tokens, *inputs))
        self._row_seconds = max(self._row_seconds, (monotonic() - began) / len(tokens))
        return logits


class MirroredCache:
    """Rank 0's shard of a cache. It records each change, so that the other ranks can repeat it."""

    _numbers = count()

    def __init__(
        self, own: PortableKVCache, changes: deque[_Change], copy_of: object = None
    ) -> None:
        self._own = own
        self._changes = changes
        self.number = next(self._numbers)
        self.mask = own.mask
        self.attend = own.attend
        changes.append(("make", self.number, copy_of))
        weakref.finalize(self, changes.append, ("drop", self.number, None))

    def __deepcopy__(self, _: object) -> "MirroredCache":
        return self.prefix(self.offset, self.offset)

    def prefix(self, length: int, room: int) -> "MirroredCache":
        return MirroredCache(
            self._own.prefix(length, room), self._changes, (self.number, length, room)
        )

    @property
    def offset(self) -> int:
        return self._own.offset

    @property
    def nbytes(self) -> int:
        return self._own.nbytes

    def reserve(self, length: int) -> None:
        self._change("reserve", length)

    def keep(self, rows: Sequence[int]) -> None:
        self._change("keep", list(rows))

    def truncate(self, length: int) -> None:
        self._change("truncate", length)

    def _change(self, method: str, argument: object) -> None:
        methodcaller(method, argument)(self._own)
        self._changes.append((method, self.number, argument))


class Leader:
    """The `Target` of rank 0."""

    takes_drafts = takes_trees = shares_passes = True

    def __init__(self, share: Mistral, link: Link) -> None:
        self.args = share.args
        self.eos_ids = share.eos_ids
        self.prefill_step = share.prefill_step
        self._share = share
        self._link = link
        self._runner = _TimedShare(share, link)
        self._changes: deque[_Change] = deque()

    def make_cache(self) -> MirroredCache:
        return MirroredCache(PortableKVCache(len(self._share.layers)), self._changes)

    def __call__(
        self,
        tokens: Sequence[int],
        cache: Any,
        positions: np.ndarray | None = None,
        mask: np.ndarray | None = None,
        last_only: bool = False,
    ) -> mx.array:
        parts = parts_of(cache)
        with self._link.in_step():
            self._link.send(
                {
                    "changes": [self._changes.popleft() for _ in range(len(self._changes))],
                    "tokens": list(tokens),
                    "caches": [each.number for each, _ in parts],
                    "sizes": cache.sizes if len(parts) > 1 else None,
                    "positions": None if positions is None else positions.tolist(),
                    "mask": None if mask is None else np.packbits(mask).tobytes().hex(),
                }
            )
            return self._runner.run(tokens, cache, positions, mask, last_only)


def follow(share: Mistral, link: Link) -> int:
    """Follow rank 0's messages until it sends an exit status, and return that status."""
    runner = _TimedShare(share, link)
    caches: dict[int, Any] = {}
    while "exit" not in (message := link.receive()):
        for what, number, argument in message["changes"]:
            if what == "make":
                source, *sizes = argument or [None]
                caches[number] = caches[source].prefix(*sizes) if sizes else share.make_cache()
            elif what == "drop":
                del caches[number]
            else:
                methodcaller(what, argument)(caches[number])

        tokens = message["tokens"]
        positions = message["positions"]
        mask = message["mask"]
        used = [caches[number] for number in message["caches"]]
        n = len(tokens)
        if mask is not None:
            bits = np.unpackbits(np.frombuffer(bytes.fromhex(mask), np.uint8), count=n * n)
            mask = bits.reshape(n, n).astype(bool)
        positions = None if positions is None else np.array(positions)
        cache = SharedCache(used, message["sizes"]) if message["sizes"] else used[0]
        runner.run(tokens, cache, positions, mask, True)  # only rank 0 needs every row's logits
    return message["exit"]
