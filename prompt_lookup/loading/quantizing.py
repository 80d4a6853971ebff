"""Quantize a model as mlx-lm does, unless that would confuse the tokens that structure a reply.

SmolLM3's rows for <think> and <tool_call> differ by less than the error of rounding to 4 bits. The
model then opens a thought where it meant a call. Such a model's head gets 8 bits.
"""

import logging
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from prompt_lookup.chat.formats import TAGGED
from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.core.errors import InputError
from prompt_lookup.core.ranges import GROUP_SIZES
from prompt_lookup.loading.checkpoint import hugging_face_name
from prompt_lookup.model import Mistral

_log = logging.getLogger(__name__)


def quantize(model: Mistral, tokenizer: Tokenizer, bits: int, group: int) -> dict[str, Any]:
    """Quantize the model in place, and return the `quantization` entry for its config."""
    _check_group_size(model, group)
    usual = {"group_size": group, "bits": bits, "mode": "affine"}
    head = "lm_head" if "lm_head" in model else "embed_tokens"
    own = {}
    if bits < 8 and _blurs_markers(model[head].weight, tokenizer, bits, group):
        _log.info(
            f"{head} gets 8 bits, since {bits} would confuse its marks of thoughts and calls."
        )
        own[head] = usual | {"bits": 8}

    def settings(path: str, layer: Any) -> Any:
        return hasattr(layer, "to_quantized") and own.get(path, usual)

    nn.quantize(model, class_predicate=settings)
    return usual | {hugging_face_name(path): its for path, its in own.items()}


def _check_group_size(model: Mistral, group: int) -> None:
    """Refuse a group size that does not divide the width of every matrix."""
    widths = {layer.weight.shape[1] for layer in model.modules() if hasattr(layer, "to_quantized")}
    if misfits := sorted(width for width in widths if width % group):
        fitting = [size for size in GROUP_SIZES if not any(width % size for width in widths)]
        remedy = f"use --q-group-size {max(fitting)}" if fitting else "no size fits, so drop -q"
        raise InputError(
            f"some matrices are {misfits[0]} wide, which is not a multiple of the group size "
            f"{group}; {remedy}"
        )


def count_weights(model: nn.Module) -> int:
    """Return the number of weights. A quantized matrix counts as it would if it were unpacked."""
    layers = (layer for layer in model.modules() if "weight" in layer)
    return sum(
        layer.weight.size * 32 // getattr(layer, "bits", 32) + layer.get("bias", mx.zeros(0)).size
        for layer in layers
    )


def _blurs_markers(weight: mx.array, tokenizer: Tokenizer, bits: int, group: int) -> bool:
    format = tokenizer.format or TAGGED
    names = {*format.openers, format.closer, *(mark for pair in format.thoughts for mark in pair)}
    ids = {tokenizer.vocabulary.get(name) for name in names} | {tokenizer.eos_id}
    markers = [i for i in ids if i is not None and i < len(weight)]
    if len(markers) < 2:
        return False
    rows = weight[mx.array(markers)].astype(mx.float32)
    rounded = mx.dequantize(*mx.quantize(rows, group, bits), group_size=group, bits=bits)
    apart = mx.linalg.norm(rows[:, None] - rows, axis=2)
    nearest = mx.where(apart > 0, apart, mx.inf).min(axis=1)
    return bool((mx.linalg.norm(rounded - rows, axis=1) > nearest).any())
