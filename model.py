"""Mistral in MLX, and a KV cache that can drop rejected rows.

Without a GPU, the kernels in runners/cpu/ replace this file's layers and cache, but only while its
code is unchanged. If you change it, MLX runs it as you wrote it.

Shapes: L rows in this pass, S rows cached before it, H heads, D values in a head, V tokens in
the vocabulary. There is no batch axis: a pass is a list of rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from prompt_lookup.core.rope import RoPE, RoPEArgs, Rotation
from prompt_lookup.core.target import AttentionCache

Array = Any  # an mx.array, or a NumPy array when the CPU kernels are in use
LAYERS_QUEUED = 4  # the device starts on this many layers while Python prepares the next ones


@dataclass(frozen=True)
class ModelArgs:
    """A model's sizes and options, under the names that its config.json gives them."""

    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int
    rms_norm_eps: float
    max_position_embeddings: int
    rope: RoPEArgs  # the base frequency of the rotary positions, and any long-context scaling
    windows: tuple[int | None, ...]  # for each layer, its sliding window or None
    tie_word_embeddings: bool = False
    qkv_bias: bool = False  # Qwen2.5
    qk_norm: bool = False  # Qwen3
    layers_without_rope: tuple[int, ...] = ()  # SmolLM3


class Attention(nn.Module):
    def __init__(self, args: ModelArgs, layer: int) -> None:
        super().__init__()
        self.args = args
        self.layer = layer
        dim = args.hidden_size
        D = args.head_dim
        self.q_proj = nn.Linear(dim, args.num_attention_heads * D, bias=args.qkv_bias)
        self.k_proj = nn.Linear(dim, args.num_key_value_heads * D, bias=args.qkv_bias)
        self.v_proj = nn.Linear(dim, args.num_key_value_heads * D, bias=args.qkv_bias)
        self.o_proj = nn.Linear(args.num_attention_heads * D, dim, bias=False)
        if args.qk_norm:
            self.q_norm = nn.RMSNorm(D, eps=args.rms_norm_eps)
            self.k_norm = nn.RMSNorm(D, eps=args.rms_norm_eps)

    def __call__(self, x: Array, rotate: Rotation, mask: Any, cache: AttentionCache) -> Array:
        shape = len(x), -1, self.args.head_dim  # (L, H, D)
        queries = self.q_proj(x).reshape(shape)
        keys = self.k_proj(x).reshape(shape)
        values = self.v_proj(x).reshape(shape)
        if self.args.qk_norm:
            queries = self.q_norm(queries)
            keys = self.k_norm(keys)
        queries, keys = rotate(queries, keys)
        return self.o_proj(cache.attend(self.layer, queries, keys, values, mask))


@partial(mx.compile, shapeless=True)  # fuses two kernels into one
def _swiglu(gate: mx.array, up: mx.array) -> mx.array:
    return nn.silu(gate) * up


class SwiGLU(nn.Module):
    def __call__(self, gate: mx.array, up: mx.array) -> mx.array:
        return _swiglu(gate, up)


class MLP(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(args.hidden_size, args.intermediate_size, bias=False)
        self.up_proj = nn.Linear(args.hidden_size, args.intermediate_size, bias=False)
        self.down_proj = nn.Linear(args.intermediate_size, args.hidden_size, bias=False)
        self.swiglu = SwiGLU()

    def __call__(self, x: Array) -> Array:
        return self.down_proj(self.swiglu(self.gate_proj(x), self.up_proj(x)))


class TransformerBlock(nn.Module):
    def __init__(self, args: ModelArgs, layer: int) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(args.hidden_size, eps=args.rms_norm_eps)
        self.self_attn = Attention(args, layer)
        self.post_attention_layernorm = nn.RMSNorm(args.hidden_size, eps=args.rms_norm_eps)
        self.mlp = MLP(args)

    def __call__(self, x: Array, rotate: Rotation, mask: Any, cache: AttentionCache) -> Array:
        x = x + self.self_attn(self.input_layernorm(x), rotate, mask, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Mistral(nn.Module):
    takes_drafts = True  # the cache can drop rejected rows
    takes_trees = True  # a pass obeys any attention mask
    shares_passes = True  # the cache computes attention, so one pass can serve several replies

    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.args = args
        self.eos_ids: frozenset[int] = frozenset()
        self.prefill_step = 512  # prompt rows in one pass; it bounds the memory of a pass
        self.cache_type: Callable[[int], AttentionCache] = KVCache
        self.embed_tokens = nn.Embedding(args.vocab_size, args.hidden_size)
        self.rope = RoPE(args.head_dim, args.rope)
        self.layers = [TransformerBlock(args, i) for i in range(len(args.windows))]
        self.norm = nn.RMSNorm(args.hidden_size, eps=args.rms_norm_eps)
        if not args.tie_word_embeddings:
            self.lm_head = nn.Linear(args.hidden_size, args.vocab_size, bias=False)

    def make_cache(self) -> AttentionCache:
        return self.cache_type(len(self.layers))

    def __call__(
        self,
        tokens: Sequence[int],
        cache: AttentionCache,
        positions: np.ndarray | None = None,
        mask: np.ndarray | None = None,
        last_only: bool = False,
    ) -> Array:
        """Return lazily computed logits: (L, V), or (1, V) with `last_only`."""
        x = self.hidden_states(tokens, cache, positions, mask)
        return self.logits(x[-1:] if last_only else x)

    def hidden_states(
        self,
        tokens: Sequence[int],
        cache: AttentionCache,
        positions: np.ndarray | None = None,
        mask: np.ndarray | None = None,
    ) -> Array:
        """Return each row's final hidden state, (L, hidden_size).

        Every row sees the cache. `mask`, (L, L), says which rows of this pass it also sees, and
        `positions`, (L,), gives its position in the text. By default the rows form a chain.
        """
        if positions is None:
            positions = cache.offset + np.arange(len(tokens))
        if mask is None:
            mask = np.tri(len(tokens), dtype=bool)
        windows = self.args.windows
        rotate = self.rope.at(positions)
        no_rope = self.args.layers_without_rope
        # Position 0 means no rotation.
        unrotated = self.rope.at(0 * positions) if no_rope else rotate
        masks = {window: cache.mask(positions, mask, window) for window in set(windows)}

        x = self.embed_tokens(mx.array(list(tokens)))
        for i, (layer, window) in enumerate(zip(self.layers, windows, strict=True)):
            x = layer(x, unrotated if i in no_rope else rotate, masks[window], cache)
            if i % LAYERS_QUEUED == 0:
                mx.async_eval(x)
        return self.norm(x)

    def logits(self, x: Array) -> Array:
        if self.args.tie_word_embeddings:
            return self.embed_tokens.as_linear(x)
        return self.lm_head(x)


class KVCache:
    """The keys and values of the first `offset` tokens, in every layer.

    A pass writes its rows past `offset`, and they are ignored until `keep` commits them. So a
    rejected draft needs no undoing. Rows that leave a sliding window stay here and are masked,
    because a ring buffer could not be rewound.
    """

    GROWTH = 256  # spare rows in a new buffer

    def __init__(self, n_layers: int) -> None:
        self.offset = 0
        self._reserved = 0  # the length of the prompt
        # Each layer's keys and values.
        self.stored: list[list[mx.array]] = [[] for _ in range(n_layers)]
        self._fresh: list[list[mx.array]] = [[] for _ in range(n_layers)]  # those of the last pass
        self._moves: dict[int, tuple[slice, mx.array]] = {}  # pending moves; see `close_gaps`

    def reserve(self, length: int) -> None:
        """Make room for a whole prompt at once, so that the buffers do not grow for each chunk."""
        self._reserved = length

    def update(self, layer: int, keys: mx.array, values: mx.array) -> list[mx.array]:
        """Write this pass's (L, H, D) keys and values; return all of them, (1, H, S + L, D)."""
        self.close_gaps(layer)
        L, H, D = keys.shape
        start = self.offset
        end = start + L
        stored = self.stored[layer]
        if not stored or stored[0].shape[2] < end:
            shape = 1, H, max(end, self._reserved) + self.GROWTH, D
            grown = [mx.zeros(shape, x.dtype) for x in (keys, values)]
            for new, old in zip(grown, stored, strict=False):
                new[:, :, :start] = old[:, :, :start]
            self.stored[layer] = stored = grown
        self._fresh[layer] = [_heads_first(keys), _heads_first(values)]
        for buffer, fresh in zip(stored, self._fresh[layer], strict=True):
            buffer[:, :, start:end] = fresh
        return [buffer[:, :, :end] for buffer in stored]

    def mask(self, positions: np.ndarray, visible: np.ndarray, window: int | None) -> Any:
        """Return the attention mask, (L, S + L): the cache and `visible`, within any window."""
        S = self.offset
        L = len(positions)
        slides = window is not None and positions.max() >= window
        if not slides and visible[-1].all():  # the last row sees all the others only in a chain
            return "causal"
        visible = np.concatenate([np.ones((L, S), bool), visible], axis=1)
        if slides:  # a row sees `window` positions, its own included
            visible &= np.concatenate([np.arange(S), positions]) > positions[:, None] - window
        return mx.array(visible)

    def attend(self, layer: int, queries: Array, keys: Array, values: Array, mask: Any) -> Array:
        """Apply grouped-query attention to (L, H, D) queries, and return (L, H * D)."""
        L, _, D = queries.shape
        keys, values = self.update(layer, keys, values)
        output = mx.fast.scaled_dot_product_attention(
            _heads_first(queries), keys, values, scale=D**-0.5, mask=mask
        )
        return output.swapaxes(1, 2).reshape(L, -1)

    def keep(self, rows: Sequence[int]) -> None:
        """Commit these rows of the last pass, and drop the other rows."""
        start = self.offset
        end = start + len(rows)
        if rows[-1] != len(rows) - 1:  # a path through a tree has gaps; a chain has none
            move = slice(start, end), mx.array(list(rows))
            self._moves = dict.fromkeys(range(len(self.stored)), move)
        else:
            self._fresh = [[] for _ in self.stored]
        # Evaluate each chunk of a prompt, or the lazy graph keeps growing.
        if end <= self._reserved:
            mx.eval(self.stored)
        if start // self.GROWTH != end // self.GROWTH:
            mx.clear_cache()  # MLX pools freed buffers, which become too small as the text grows
        self.offset = end

    def close_gaps(self, layer: int) -> None:
        """Move the accepted rows together. This is deferred so that the next pass starts sooner."""
        if layer in self._moves:
            places, rows = self._moves.pop(layer)
            # Read the pass's own rows: MLX copies a buffer that is both read and written.
            for buffer, written in zip(self.stored[layer], self._fresh[layer], strict=True):
                buffer[:, :, places] = mx.take(written, rows, axis=2)

    def truncate(self, length: int) -> None:
        """Forget all but the first `length` tokens."""
        if not 0 <= length <= self.offset:
            raise ValueError(f"cannot truncate {self.offset} cached tokens to {length}")
        self.offset = length

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for stored in self.stored for buffer in stored)


def _heads_first(x: mx.array) -> mx.array:
    """Reshape (L, H, D) to the (1, H, L, D) that MLX's attention takes, without copying."""
    return mx.expand_dims(x.swapaxes(0, 1), 0)
