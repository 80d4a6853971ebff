"""A LoRA adapter in mlx-lm's format, on our own model.

The adapter is kept separate from the weights, as in mlx-lm. If it were merged into quantized
weights, most of it would be lost to rounding.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_unflatten

from prompt_lookup.core.errors import InputError, reading
from prompt_lookup.model import Array, Mistral
from prompt_lookup.system.files import read_json

_REMEDY = "give --adapter-path the folder that mlx_lm.lora wrote for this model"
_BLOCK = 32  # a rank is padded with zeros to a multiple of this, which the CPU kernels need


@dataclass(frozen=True)
class Lora:
    folder: Path
    weights: dict[str, mx.array]
    scale: float
    is_plain: bool  # false for DoRA, a full fine-tune or an adapted embedding, which need mlx-lm


def adapter_files(name: str | Path) -> list[Path]:
    folder = Path(name).expanduser()
    files = [folder / "adapter_config.json", folder / "adapters.safetensors"]
    for file in files:
        if not file.is_file():
            raise InputError(f"the adapter {folder} has no {file.name}; {_REMEDY}")
    return files


def read_lora(name: str | Path) -> Lora:
    folder = Path(name).expanduser()
    with reading(f"the adapter in {folder}", _REMEDY):
        config = read_json(folder / "adapter_config.json")
        kind = config.get("fine_tune_type", "lora")
        scale = 1.0 if kind == "full" else float(config["lora_parameters"]["scale"])
        weights: Any = mx.load(str(folder / "adapters.safetensors"))
        if not weights or not all(mx.isfinite(x).all().item() for x in weights.values()):
            raise ValueError("its weights are missing or not finite")
    is_plain = kind == "lora" and not any("embed" in key for key in weights)
    return Lora(folder, weights, scale, is_plain)


class _Adapted(nn.Module):
    def __init__(self, linear: Any, a: mx.array, b: mx.array) -> None:
        super().__init__()
        self.linear = linear
        self.down = nn.Linear(1, 1, bias=False)
        self.up = nn.Linear(1, 1, bias=False)
        spare = -len(b) % _BLOCK
        self.down.weight = mx.pad(a.T, [(0, spare), (0, 0)])
        self.up.weight = mx.pad(b.T, [(0, 0), (0, spare)])

    def __call__(self, x: Array) -> Array:
        return self.linear(x) + self.up(self.down(x)).astype(x.dtype)


def adapt(model: Mistral, lora: Lora) -> None:
    modules = dict(model.named_modules())
    adapted = []
    for name in sorted({key.rpartition(".")[0] for key in lora.weights}):
        linear = modules.get(path := name.removeprefix("language_model.").removeprefix("model."))
        a, b = (lora.weights.get(f"{name}.lora_{part}") for part in "ab")
        if a is None or b is None or not _fits(linear, a, b):
            raise InputError(f"the adapter {lora.folder} does not fit, at {name}; {_REMEDY}")
        adapted.append((path, _Adapted(linear, a, lora.scale * b)))
    model.update_modules(tree_unflatten(adapted))


def _fits(linear: Any, a: mx.array, b: mx.array) -> bool:
    if not isinstance(linear, nn.Linear | nn.QuantizedLinear) or (a.ndim, b.ndim) != (2, 2):
        return False
    n_outputs, n_inputs = linear.weight.shape
    n_inputs = n_inputs * 32 // getattr(linear, "bits", 32)
    return a.shape == (n_inputs, len(b)) and b.shape[1] == n_outputs
