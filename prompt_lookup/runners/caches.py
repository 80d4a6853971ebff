"""The KV cache of model.py, extended with the optional methods of core/caches.py."""

import mlx.core as mx

from prompt_lookup.model import KVCache


class PortableKVCache(KVCache):
    def prefix(self, length: int, room: int) -> "PortableKVCache":
        copy = PortableKVCache(len(self.stored))
        copy.reserve(room)
        if length:
            copy.restore(self.export(0, length), length)
        return copy

    def export(self, start: int, end: int) -> list[mx.array]:
        """Return each layer's keys and then its values, in the form that `update` takes."""
        for layer in range(len(self.stored)):
            self.close_gaps(layer)
        return [x[0, :, start:end].swapaxes(0, 1) for layer in self.stored for x in layer]

    def restore(self, arrays: list[mx.array], n_tokens: int) -> None:
        for layer in range(len(self.stored)):
            self.update(layer, arrays[2 * layer], arrays[2 * layer + 1])
        self.keep(range(n_tokens))
