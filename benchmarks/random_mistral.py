"""Write a random Mistral-7B in 4 bits: python -m benchmarks.random_mistral FOLDER

It has the sizes and the file layout of mlx-community/Mistral-7B-Instruct-v0.3-4bit, so it costs the
same time and memory. What it says is noise.
"""

import json
import shutil
from pathlib import Path

import mlx.core as mx
import numpy as np

from benchmarks.replies import mistral_tokenizer
from prompt_lookup.cli.command import Parser, run_command
from prompt_lookup.core.errors import InputError

FULL = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
NARROW = dict(zip(FULL, (128, 128, 4, 1), strict=True))
_LAYERS, _HEAD, _VOCABULARY, _GROUP = 32, 128, 32768, 64


def write_mistral(folder: Path, sizes: dict[str, int]) -> None:
    rng, tensors = np.random.default_rng(0), {}
    dim, inner, heads, kv_heads = sizes.values()

    def matrix(name: str, outputs: int, inputs: int) -> None:
        packed = rng.integers(2**32, size=(outputs, inputs // 8), dtype=np.uint32)
        scales = rng.uniform(0.1, 0.3, (outputs, inputs // _GROUP)) / inputs**0.5
        tensors[f"{name}.weight"] = mx.array(packed)
        tensors[f"{name}.scales"] = mx.array(scales.astype(np.float16))
        tensors[f"{name}.biases"] = mx.array((-7.5 * scales).astype(np.float16))

    matrix("model.embed_tokens", _VOCABULARY, dim)
    matrix("lm_head", _VOCABULARY, dim)
    tensors["model.norm.weight"] = mx.ones(dim, mx.float16)
    for layer in (f"model.layers.{i}" for i in range(_LAYERS)):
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
        "num_hidden_layers": _LAYERS,
        "head_dim": _HEAD,
        "vocab_size": _VOCABULARY,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "tie_word_embeddings": False,
        "quantization": {"group_size": _GROUP, "bits": 4},
    }
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = mistral_tokenizer("mistral_instruct_tokenizer_240323.model.v3")
    shutil.copyfile(tokenizer, folder / "tokenizer.model")
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    mx.save_safetensors(str(folder / "model.safetensors"), tensors, {"format": "mlx"})


def _write() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("folder", type=Path)
    if (folder := parser.parse_args().folder).exists():
        raise InputError(f"{folder} exists; name a new folder")
    write_mistral(folder, FULL)


if __name__ == "__main__":
    run_command(_write)
