"""Fast leaf operations for machines where MLX has no GPU. A Mac never imports this file.

MLX's CPU kernels make N rows cost N times one, so no draft could pay. `accelerate` swaps the
model's leaves for NumKong and NumPy ones, as nn.quantize swaps layers. The forward pass stays
in model.py, and carries NumPy arrays from end to end.

A row's logits do not depend on the other rows in its pass. The linear layers guarantee that.
Attention goes through BLAS, whose order of summing varies with the shapes, so it runs and is
cached in float64, where that noise is far below the rounding that follows.
"""

import ctypes
from collections.abc import Callable, Iterable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from cpu_linear import OPENMP, THREADS, Embedding, Linear, floats, fuse
from model import Mistral
from rope import RoPE

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_WORTH_SHARING = 2_000_000  # multiply-adds; below this, handing work to a thread costs more


def _rms_norm(norm: nn.RMSNorm) -> Callable[[np.ndarray], np.ndarray]:
    n = norm.weight.size
    weight, eps = floats(norm.weight) * n**0.5, norm.eps * n  # with the mean's 1/n folded in

    def normalize(x: np.ndarray) -> np.ndarray:
        y = x * weight
        y /= np.sqrt(np.square(x).sum(-1, keepdims=True) + eps)
        return y

    return normalize


def _swiglu(gate: np.ndarray, up: np.ndarray) -> np.ndarray:
    half = gate * 0.5  # silu(g) = g/2 * (1 + tanh(g/2)), which cannot overflow
    y = np.tanh(half)
    y += 1
    y *= half
    y *= up
    return y


class _RoPE(RoPE):
    """Each pair of values is a complex number, so a rotation is one multiplication."""

    def at(self, positions: np.ndarray) -> Callable[..., Any]:
        turn = np.exp(1j * positions[:, None, None] * self.frequencies)  # (L, 1, D / 2)
        scaled = turn * self.query_scale(positions) * self.head_dim**-0.5  # attention's scale too
        return lambda queries, keys: (
            (queries.view(np.complex64) * scaled).view(np.float64),
            (keys.view(np.complex64) * turn).view(np.float64),
        )


def _pair_up(layer: nn.Module, D: int) -> None:
    """Reorder each head's outputs to make RoPE's pairs neighbours. No score changes."""
    for name, x in layer.items():
        layer[name] = x.reshape(-1, 2, D // 2, *x.shape[1:]).swapaxes(1, 2).reshape(x.shape)


def _in_parallel(function: Callable[[slice], None], parts: Iterable[slice]) -> None:
    """Borrow NumKong's threads. They are awake already, and a second pool would fight them."""
    queue, failures = iter(parts), []

    def work(_: object = None) -> None:
        try:
            for part in queue:
                function(part)
        except Exception as error:  # it cannot pass through OpenMP's C code
            failures.append(error)

    callback = _Callback(work)
    try:
        OPENMP.GOMP_parallel_start(callback, None, THREADS)
        work()
    finally:
        OPENMP.GOMP_parallel_end()
    if failures:
        raise failures[0]


def _attend(
    queries: np.ndarray, keys: np.ndarray, values: np.ndarray, mask: np.ndarray | str
) -> np.ndarray:
    (H, L, D), (K, S, _) = queries.shape, keys.shape
    # The query heads that share a KV head become rows of one matmul, (K, H / K * L, D).
    # BLAS has its quickest small kernel for rows that are stored as columns.
    queries = queries.reshape(K, -1, D).swapaxes(1, 2).copy().swapaxes(1, 2)
    output = np.empty(queries.shape, np.float32)
    hidden = None  # the mask's last columns, from the first that hides anything
    if not isinstance(mask, str):
        hidden = ~mask[:, mask.all(axis=0).argmin() :]
    elif L > 1:
        hidden = np.arange(L)[:, None] < np.arange(L)

    def attend(heads: slice) -> None:
        scores = queries[heads] @ keys[heads].swapaxes(1, 2)
        if hidden is not None:
            np.copyto(scores.reshape(-1, L, S)[..., -hidden.shape[1] :], -np.inf, where=hidden)
        scores -= scores.max(-1, keepdims=True)
        np.exp(scores, out=scores)
        np.divide(scores @ values[heads], scores.sum(-1, keepdims=True), out=output[heads])

    work = keys.size * (H // K * L + 8)  # reading the cache costs about as much as eight rows
    if work < _WORTH_SHARING:
        attend(slice(None))
    else:  # big jobs go a head at a time, which keeps the scores small
        step = -(-K // THREADS) if work < 20 * _WORTH_SHARING else 1
        _in_parallel(attend, [slice(i, i + step) for i in range(0, K, step)])
    return output.reshape(H, L, D)


def weight_bytes(model: Mistral) -> int:
    """The memory that the weights will take here, where quantized ones are expanded."""
    layers = [layer for layer in model.modules() if "weight" in layer]
    values = sum(x.weight.size * 32 // getattr(x, "bits", 32) for x in layers)
    return values * model.norm.weight.dtype.size


def accelerate(model: Any) -> None:
    """Swap a Mistral's leaves in place. Weights leave MLX one by one, so none is held twice."""
    # OpenBLAS's own threads would also fight NumKong's. Its builds name this call differently.
    blas = ctypes.CDLL(np._core._multiarray_umath.__file__)  # type: ignore[attr-defined]
    for name in ("scipy_openblas_set_num_threads64_", "openblas_set_num_threads"):
        if hasattr(blas, name):
            getattr(blas, name)(1)

    dtype, D = model.norm.weight.dtype, model.args.head_dim
    model.embed_tokens = Embedding([model.embed_tokens], dtype)
    if "lm_head" in model:
        model.lm_head = Linear([model.lm_head], dtype)
    for layer in model.layers:
        mx.clear_cache()
        attention, mlp = layer.self_attn, layer.mlp
        for name in attention.keys() & {"q_proj", "k_proj", "q_norm", "k_norm"}:
            _pair_up(attention[name], D)
        for module, names in (
            (attention, ["q_proj", "k_proj", "v_proj"]),
            (attention, ["o_proj"]),
            (mlp, ["gate_proj", "up_proj"]),
            (mlp, ["down_proj"]),
        ):
            for name, leaf in zip(names, fuse([module[n] for n in names], dtype), strict=True):
                setattr(module, name, leaf)
        attention.attend, mlp.swiglu = _attend, _swiglu
    for module in model.modules():
        for name, leaf in list(module.items()):
            if isinstance(leaf, nn.RMSNorm):
                setattr(module, name, _rms_norm(leaf))
    mx.clear_cache()
    model.rope = _RoPE(D, model.args.rope)
    model.xp = np
    model.prefill_step = 64  # from 128 rows on, NumKong picks a kernel that is slower here
