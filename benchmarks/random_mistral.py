"""A random Mistral in 4 bits, with the real one's layers and files, at its true width or narrow."""

import json
import shutil
from pathlib import Path

import mlx.core as mx
import numpy as np

from benchmarks.replies import mistral_tokenizer

MISTRAL_7B = {  # v0.1, which wrote the recorded replies
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
}
NARROW = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "vocab_size": 32768,
}
LAYERS = 32
_TOKENIZERS = {32000: "tokenizer.model.v1", 32768: "mistral_instruct_tokenizer_240323.model.v3"}
_HEAD = 128
_GROUP = 64


def write_mistral(folder: Path, sizes: dict[str, int], layers: int = LAYERS) -> None:
    rng = np.random.default_rng(0)
    tensors = {}
    dim, inner, heads, kv_heads, vocabulary = sizes.values()

    def matrix(name: str, outputs: int, inputs: int) -> None:
        packed = rng.integers(2**32, size=(outputs, inputs // 8), dtype=np.uint32)
        scales = rng.uniform(0.1, 0.3, (outputs, inputs // _GROUP)) / inputs**0.5
        tensors[f"{name}.weight"] = mx.array(packed)
        tensors[f"{name}.scales"] = mx.array(scales.astype(np.float16))
        tensors[f"{name}.biases"] = mx.array((-7.5 * scales).astype(np.float16))

    matrix("model.embed_tokens", vocabulary, dim)
    matrix("lm_head", vocabulary, dim)
    tensors["model.norm.weight"] = mx.ones(dim, mx.float16)
    for layer in (f"model.layers.{i}" for i in range(layers)):
        for name, count in (("q", heads), ("k", kv_heads), ("v", kv_heads)):
            matrix(f"{layer}.self_attn.{name}_proj", count * _HEAD, dim)
        matrix(f"{layer}.self_attn.o_proj", dim, heads * _HEAD)
        matrix(f"{layer}.mlp.gate_proj", inner, dim)
        matrix(f"{layer}.mlp.up_proj", inner, dim)
        matrix(f"{layer}.mlp.down_proj", dim, inner)
        for name in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"{layer}.{name}.weight"] = mx.ones(dim, mx.float16)

    config = sizes | {
        "model_type": "mistral",
        "num_hidden_layers": layers,
        "head_dim": _HEAD,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "tie_word_embeddings": False,
        "quantization": {"group_size": _GROUP, "bits": 4},
    }
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(mistral_tokenizer(_TOKENIZERS[vocabulary]), folder / "tokenizer.model")
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    mx.save_safetensors(str(folder / "model.safetensors"), tensors, {"format": "mlx"})
