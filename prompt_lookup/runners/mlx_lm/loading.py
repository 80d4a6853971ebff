"""Make a runner from a model folder, or from what `mlx_lm.load` returned."""

import json
import logging
from collections.abc import Mapping
from dataclasses import fields
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import mlx.core as mx
from mlx_lm import utils

from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.core.errors import InputError, reading
from prompt_lookup.core.runner import Runner
from prompt_lookup.loading.checkpoint import eos_ids, set_dtype
from prompt_lookup.loading.config import UnknownArchitectureError
from prompt_lookup.loading.files import require_weights
from prompt_lookup.loading.lora import Lora
from prompt_lookup.runners.mlx_lm.check import best_adapter
from prompt_lookup.runners.mlx_lm.context import context_of
from prompt_lookup.runners.mlx_lm.known import is_sharded
from prompt_lookup.runners.mlx_lm.plain import ModelSizes, vocab_size_of
from prompt_lookup.runners.weights import describe, keep_in_memory, mlx_device
from prompt_lookup.system.files import Stamps, matching, read_json
from prompt_lookup.system.machine import has_gpu

_log = logging.getLogger(__name__)


def wrap_pair(model: Any, tokenizer: Any) -> tuple[Runner, Tokenizer]:
    if is_sharded(model):
        raise InputError(
            "a sharded mlx-lm model cannot use drafts, because each rank would make its own; "
            "generate with mlx-lm, or use --distributed"
        )
    keep_in_memory()
    # the folder, whose config gives the context length
    source = getattr(tokenizer, "name_or_path", "")
    config = read_json(Path(source, "config.json")) if source else {}
    ours = our_tokenizer(model, tokenizer)
    return wrap(model, stop_ids(tokenizer) | ours.stop_ids, config), ours


def wrap(
    model: Any, stops: frozenset[int], config: Mapping[str, Any], files: Stamps | None = None
) -> Runner:
    """Return a runner for the model. The model may belong to a caller, so it is not modified."""
    mx.eval(model.parameters())
    # Only the thread that made a lazy array can evaluate it. Some, such as RoPE's tables, are not
    # among the parameters.
    for part in model.modules():
        mx.eval([x for name, x in part.items() if name[0] == "_"], list(vars(part).values()))
    sizes = ModelSizes(vocab_size_of(model), context_of(model, config))
    adapter = best_adapter(model, stops, sizes)
    back_end = f"{mlx_device()}, with mlx-lm's model"
    traits = describe(
        model,
        adapter.args,
        back_end,
        files=files or {},
        is_async=True,
        accepts_lazy_tokens=True,
        needs_checkpoints=adapter.needs_checkpoints,
    )
    return Runner(adapter, traits)


def stop_ids(tokenizer: Any) -> frozenset[int]:
    stops = {*(getattr(tokenizer, "eos_token_ids", None) or ()), tokenizer.eos_token_id}
    return frozenset(i for i in stops if i is not None)


def our_tokenizer(model: Any, tokenizer: Any) -> Tokenizer:
    with TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        # otherwise the model would be treated as Mistral
        family = {"model_type": getattr(model, "model_type", "")}
        Path(folder, "config.json").write_text(json.dumps(family))
        return Tokenizer(Path(folder))


def check_architecture(folder: Path, error: UnknownArchitectureError) -> None:
    family = error.family
    if read_json(folder / "config.json").get("model_file"):
        raise InputError(
            f"the architecture {family!r} needs code from the model's repository, which is never "
            "run; use another model"
        )
    name = utils.MODEL_REMAPPING.get(str(family), str(family))
    if not (name.replace("-", "_").isidentifier() and find_spec(f"mlx_lm.models.{name}")):
        raise InputError(
            f"unsupported architecture {family!r}, here and in mlx-lm; update mlx-lm, or use "
            "another model"
        )
    # an unsupported variant of one of our families, whose setting mlx-lm might silently ignore
    if error.setting:
        with reading(f"the architecture {family!r} in mlx-lm", "update mlx-lm"):
            known = fields(import_module(f"mlx_lm.models.{name}").ModelArgs)
        names = {field.name.replace("rope_parameters", "rope_scaling") for field in known}
        if error.setting not in names:
            raise InputError(f"unsupported {error.what}, here and in mlx-lm; use another model")


def _older_rope(folder: Path) -> dict[str, Any]:
    """Return the RoPE settings under their older names. transformers 5 writes `rope_parameters`,
    which mlx-lm's Llama and Qwen silently ignore.
    """
    config = read_json(folder / "config.json")
    rope = config.get("rope_parameters")
    if not rope or config.get("model_type") not in (
        "llama",
        "mistral",
        "qwen2",
        "qwen3",
        "smollm3",
    ):
        return {}
    older = {"rope_theta": rope["rope_theta"]} if "rope_theta" in rope else {}
    return older | ({} if rope.get("rope_type", "default") == "default" else {"rope_scaling": rope})


def load_with_mlx_lm(
    folder: Path, family: object, dtype: str | None, files: Stamps, lora: Lora | None
) -> tuple[Runner, Tokenizer]:
    require_weights(folder)
    with reading(f"{folder} with mlx-lm, as the architecture {family!r}"):
        model, config = utils.load_model(
            folder, lazy=True, model_config=_older_rope(folder), trust_remote_code=False
        )
        set_dtype(model, dtype)
        stops: frozenset[int] = frozenset()
        if matching(folder, "tokenizer.json", "tokenizer.model", "tekken.json"):
            tokenizer = Tokenizer(folder)
        else:  # transformers can build a tokenizer from older files
            theirs = utils.load_tokenizer(folder, {"trust_remote_code": False})
            tokenizer = our_tokenizer(model, theirs)
            stops = stop_ids(theirs)
        mx.eval(model.parameters())
    if lora:
        with reading(f"the adapter in {lora.folder}", "give one that was made for this model"):
            utils.load_adapters(model, str(lora.folder))
    model.eval()
    keep_in_memory()
    runner = wrap(model, stops | eos_ids(folder, tokenizer), config, files)
    if not has_gpu():
        _log.info(f"mlx-lm runs this {family} model on MLX's kernels, which are slow with no GPU.")
    return runner, tokenizer
