"""Read any supported checkpoint as Hugging Face's tensors, and build the model from them.

MLX reads a tensor from disk when it is first evaluated, so nothing here allocates memory for the
weights.
"""

import re
from pathlib import Path
from typing import cast

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map_with_path

from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.core.errors import InputError, reading
from prompt_lookup.loading.config import (
    FP8_REFUSAL,
    Config,
    model_args,
    read_config,
    stop_ids,
)
from prompt_lookup.loading.files import require_weights
from prompt_lookup.model import Mistral
from prompt_lookup.system.files import read_json

_NATIVE_NAMES = {
    "tok_embeddings": "embed_tokens",
    "output": "lm_head",
    "attention": "self_attn",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "feed_forward": "mlp",
    "wq": "q_proj",
    "wk": "k_proj",
    "wv": "v_proj",
    "wo": "o_proj",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
}
_UNUSED = re.compile("inv_freq|vision_|multi_modal_projector|patch_merger|pre_mm_projector")


def _rename(name: str) -> str:
    """Return a tensor's path in `Mistral`, which is Hugging Face's name without its prefixes."""
    parts = [part for part in name.split(".") if part not in ("model", "language_model")]
    return ".".join(_NATIVE_NAMES.get(part, part) for part in parts)


def _read_weights(folder: Path, head_dim: int) -> dict[str, mx.array]:
    weights = {}
    for path in require_weights(folder):
        with reading(path, "it is missing, truncated or corrupt, so download it again"):
            for name, tensor in cast(dict[str, mx.array], mx.load(str(path))).items():
                if re.search("weight_scale|qscale_", name):
                    raise InputError(FP8_REFUSAL)
                if re.search(r"\.(qweight|qzeros|trellis|q_weight|absmax|weight_packed)\b", name):
                    raise InputError(
                        "unsupported GPTQ, AWQ, EXL or bitsandbytes weights; use the model's BF16 "
                        "or MLX version"
                    )
                if re.search(r"\.attention\.w[qk]\.", name):
                    # Mistral's native RoPE pairs adjacent rows, while ours pairs the two halves of
                    # a head.
                    pairs = tensor.reshape(-1, head_dim // 2, 2, tensor.shape[-1])
                    tensor = pairs.swapaxes(1, 2).reshape(tensor.shape)
                if not _UNUSED.search(name):
                    weights[_rename(name)] = tensor
    return weights


def _check(model: Mistral, weights: dict[str, mx.array], folder: Path) -> None:
    expected = dict(tree_flatten(model.parameters()))
    remedy = "download or convert the model again"
    if missing := sorted(expected.keys() - weights.keys()):
        raise InputError(f"{folder} lacks the tensor {hugging_face_name(missing[0])}; {remedy}")
    for name, tensor in weights.items():
        if name not in expected:
            raise InputError(f"{folder} has a tensor {name} that its config leaves out; {remedy}")
        if tensor.shape != (shape := expected[name].shape):
            raise InputError(f"{name} is {tensor.shape}, but the config says {shape}; {remedy}")
        if _is_float(expected[name]) and not _is_float(tensor):  # MLX reads FP8 as plain bytes
            raise InputError(f"{name} is FP8 or integer; use the model's BF16 or MLX version")


def _is_float(tensor: mx.array) -> bool:
    return mx.issubdtype(tensor.dtype, mx.floating)


def hugging_face_name(path: str) -> str:
    return path if path.startswith("lm_head") else f"model.{path}"


def set_dtype(model: nn.Module, dtype: str | None) -> None:
    if dtype not in (None, "", "float32", "float16", "bfloat16"):
        raise InputError(f"dtype cannot be {dtype!r}; use float32, float16 or bfloat16")
    if not dtype:
        return
    may_cast = getattr(model, "cast_predicate", lambda name: True)  # some tensors must stay exact

    def cast_one(name: str, x: mx.array) -> mx.array:
        return x.astype(getattr(mx, dtype)) if _is_float(x) and may_cast(name) else x

    model.update(tree_map_with_path(cast_one, model.parameters()))


def read_model(folder: Path, dtype: str | None = None) -> tuple[Mistral, Config]:
    """Return the model, with its weights still on disk, and its config."""
    config = read_config(folder)
    weights = _read_weights(folder, config["head_dim"])
    if config.get("tie_word_embeddings") and "embed_tokens.weight" not in weights:
        weights = {name.replace("lm_head", "embed_tokens"): x for name, x in weights.items()}
    if config.get("tie_word_embeddings") is None:
        config["tie_word_embeddings"] = "lm_head.weight" not in weights
    elif "lm_head.weight" in weights:
        config["tie_word_embeddings"] = False
    model = Mistral(model_args(config))

    if stored := config.get("quantization"):
        # The config lists the default settings, and exceptions for single layers under those
        # layers' names.
        shared = {key: stored[key] for key in ("group_size", "bits", "mode") if key in stored}
        own = {_rename(key): value for key, value in stored.items() if isinstance(value, dict)}
        with reading(f"the quantization settings in {folder}"):
            nn.quantize(
                model,
                class_predicate=lambda path, _: (
                    f"{path}.scales" in weights and own.get(path, shared)
                ),
            )
        config["quantization"] = shared | {hugging_face_name(k): v for k, v in own.items()}

    _check(model, weights, folder)
    model.load_weights(list(weights.items()))
    set_dtype(model, dtype)
    return model, config


def eos_ids(folder: Path, tokenizer: Tokenizer) -> frozenset[int]:
    """Return the stop tokens from every source.

    A model that missed one would run into the next turn.
    """
    found = list(tokenizer.stop_ids)
    for path in (folder / "config.json", folder / "generation_config.json"):
        settings = read_json(path)
        found += stop_ids(settings, path) + stop_ids(settings.get("text_config") or {}, path)
    return frozenset(i for i in found if i >= 0)
