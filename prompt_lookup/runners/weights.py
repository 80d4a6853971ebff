"""Operations on a model's weights that all back ends share."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from prompt_lookup.core.runner import Traits
from prompt_lookup.system.machine import has_gpu


def mlx_device() -> str:
    if not has_gpu():
        return "MLX on the CPU"
    return "MLX on Metal" if mx.metal.is_available() else "MLX on CUDA"


def tensor_types(weights: nn.Module) -> list[tuple[Any, str]]:
    return [(x.shape, str(x.dtype)) for x in dict(tree_flatten(weights.parameters())).values()]


def describe(weights: nn.Module, sizes: object, back_end: str, **more: Any) -> Traits:
    """Return the model's traits. Call this before a back end changes the weights."""
    tensors = tensor_types(weights)
    formats = {dtype.rpartition(".")[2] for _, dtype in tensors if "float" in dtype}
    formats |= {f"{module.bits} bits" for module in weights.modules() if hasattr(module, "bits")}
    identity = repr((sizes, tensors, back_end))
    n_layers = len(getattr(weights, "layers", ())) or 1  # an mlx-lm model may have no `layers`
    return Traits(back_end, identity, " and ".join(sorted(formats)), n_layers=n_layers, **more)


def keep_in_memory() -> None:
    """Wire the weights into memory, so that macOS does not page them out between passes."""
    if has_gpu() and (limit := mx.device_info().get("max_recommended_working_set_size")):
        mx.set_wired_limit(int(limit))
