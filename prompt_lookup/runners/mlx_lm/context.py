"""Find the context length of an mlx-lm model. mlx-lm itself does not enforce one."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

_UNSTATED_CONTEXT = 2**20
_CONTEXT_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "max_sequence_length",
    "seq_length",
    "max_context_length",
    "model_max_length",
    "n_ctx",
)


def context_of(model: Any, config: Mapping[str, Any]) -> int:
    """Return the context length.

    If the config omits it, use transformers' default for the family, on which such configs rely.
    """
    if stated := _context_in(config):
        return stated
    with suppress(Exception):  # transformers may not know the family
        if family := config.get("model_type"):
            from transformers import AutoConfig

            if usual := _context_in(AutoConfig.for_model(family).to_dict()):
                return usual
    all_args = (getattr(part, "args", None) for part in [model, *model.modules()])
    contexts = (_context_in(getattr(args, "__dict__", args)) for args in all_args)
    return next(filter(None, contexts), _UNSTATED_CONTEXT)


def _context_in(config: Any) -> int | None:
    """Return the context length in a config.

    Its key differs among families, and some nest it in the text model's settings.
    """
    if not isinstance(config, Mapping):
        return None
    for inner in ("text_config", "llm_config", "language_config"):
        nested = config.get(inner)
        family = {"model_type": config.get("model_type")}
        if isinstance(nested, Mapping) and (found := _context_in({**family, **nested})):
            return found
    stated = (config.get(key) for key in _CONTEXT_KEYS)
    context = next((n for n in stated if isinstance(n, int) and n > 1), None)
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    if not (context and isinstance(rope, Mapping)):
        return context
    kind = rope.get("rope_type") or rope.get("type")
    is_scaled_already = str(config.get("model_type")).startswith("gemma3")
    if kind in ("yarn", "linear", "dynamic") and not is_scaled_already:
        original = rope.get("original_max_position_embeddings") or context
        context = max(context, int((rope.get("factor") or 1) * original))
    return context
