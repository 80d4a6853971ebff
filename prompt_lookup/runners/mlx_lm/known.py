"""The mlx-lm layers that are tested with our hooks.

A check on a few rows cannot see what a model does only in a long text, on Metal or on another
thread. Trees, shared passes and replays are therefore limited to the files below. For each file, a
test runs a small model past its window, with the Metal branch simulated. To add a file, check it
for compiled steps, sparse attention and writes to its cache, and then add a model to
tests/support/families.py.
"""

import mlx.nn as nn

TESTED = frozenset(
    {
        *("falcon_h1", "gpt_oss", "lfm2", "lfm2_moe", "llama", "phi", "phi3", "smollm3"),
        *("gemma", "gemma2", "gemma3", "gemma3_text", "gemma4", "gemma4_text"),
        *("glm", "glm4", "glm4_moe", "glm4_moe_lite"),
        *("granite", "granitemoe", "granitemoehybrid"),
        *("ministral3", "mistral3", "mixtral", "nemotron", "nemotron_h"),
        *("qwen2", "qwen3", "qwen3_5", "qwen3_5_moe", "qwen3_moe", "qwen3_next"),
        *("activations", "mla", "rope_utils", "switch_layers"),  # parts that several families use
    }
)
_GENERAL = ("mlx.nn.layers.", "mlx_lm.tuner.")  # MLX's own layers, and adapters


def untested_layer(model: nn.Module) -> str | None:
    """Return the class name of a layer that is not from a tested file, or None."""
    for kind in map(type, model.modules()):
        file = kind.__module__
        if not (file.startswith(_GENERAL) or file.removeprefix("mlx_lm.models.") in TESTED):
            return f"{file}.{kind.__name__}"
    return None


def rope_depends_on_pass_length(model: nn.Module) -> bool:
    """Return True if the model's RoPE rotates a row differently when guesses follow it."""
    return any("DynamicNTK" in type(module).__name__ for module in model.modules())


def is_sharded(model: nn.Module) -> bool:
    """Return True if this is one rank's part of a model, as mlx-lm's `sharded_load` returns."""
    return any(
        type(module).__module__ == "mlx.nn.layers.distributed"
        or getattr(module, "sharding_group", None) is not None
        or getattr(module, "pipeline_size", 1) > 1
        for module in model.modules()
    )


def drops_out(model: nn.Module) -> bool:
    """Return True if dropout is active, so that a pass would draw random numbers."""
    dropouts = (x for x in model.modules() if isinstance(x, nn.Dropout))
    return any(x.training and x._p_1 != 1 for x in dropouts)  # noqa: SLF001
