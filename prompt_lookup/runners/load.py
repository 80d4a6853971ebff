"""Load a model. This is the only place that chooses its back end."""

import logging
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import mlx.core as mx

from prompt_lookup.chat.tokenizer import Tokenizer, check_tokenizer
from prompt_lookup.core.errors import InputError, reading
from prompt_lookup.core.runner import Runner
from prompt_lookup.drafters.reader import check_draft_model
from prompt_lookup.drafters.translation import TranslatedModel
from prompt_lookup.loading.checkpoint import eos_ids, read_model
from prompt_lookup.loading.config import UnknownArchitectureError
from prompt_lookup.loading.files import files_in_use
from prompt_lookup.loading.hub import locate
from prompt_lookup.loading.lora import adapt, adapter_files, read_lora
from prompt_lookup.runners import model_code
from prompt_lookup.runners.caches import PortableKVCache
from prompt_lookup.runners.mlx_lm.version import require_mlx_lm
from prompt_lookup.runners.weights import describe, keep_in_memory, mlx_device
from prompt_lookup.system.files import read_json, stamps_of
from prompt_lookup.system.machine import has_gpu


def load(
    name: str | Path | None = None,
    dtype: str | None = None,
    pure_mlx: bool = False,
    adapter_path: str | Path | None = None,
) -> tuple[Runner, Tokenizer]:
    """Load a model and its tokenizer from a folder or a Hugging Face repo.

    The arguments match main.py's flags of the same names.
    """
    adapter = [] if adapter_path is None else adapter_files(adapter_path)
    folder = locate_any(name)
    files = stamps_of(files_in_use(folder) + adapter)  # taken before any weights are read
    lora = None if adapter_path is None else read_lora(adapter_path)
    if lora and not lora.is_plain:
        require_mlx_lm("this kind of adapter")
        from prompt_lookup.runners.mlx_lm.loading import load_with_mlx_lm

        family = read_json(folder / "config.json").get("model_type")
        return load_with_mlx_lm(folder, family, dtype, files, lora)
    try:
        model, _ = read_model(folder, dtype)
    except UnknownArchitectureError as error:
        _require_mlx_lm_support(folder, error)
        from prompt_lookup.runners.mlx_lm.loading import load_with_mlx_lm

        return load_with_mlx_lm(folder, error.family, dtype, files, lora)

    if lora:
        adapt(model, lora)
    changed = model_code.changed_files()
    wants_kernels = sys.platform == "linux" and not (pure_mlx or has_gpu())
    uses_kernels = wants_kernels and not changed
    if not uses_kernels:
        with reading(f"the weights in {folder}"):
            mx.async_eval(model.parameters())  # MLX reads the weights while we build the tokenizer
    tokenizer = Tokenizer(folder)
    model.eos_ids = eos_ids(folder, tokenizer)
    sizes = model.args, model_code.digests()
    if uses_kernels:
        from prompt_lookup.runners.cpu.leaves import accelerate
        from prompt_lookup.runners.cpu.panel_files import path_for

        back_end = "our CPU kernels"
        traits = describe(model, sizes, back_end, files=files, is_bit_exact=True)
        accelerate(model, kept=path_for(list(files.values()), traits.identity))
    else:
        # an edited model gets its own cache, and no lazy tokens
        is_ours = "model.py" not in changed
        traits = describe(
            model, sizes, mlx_device(), files=files, is_async=True, accepts_lazy_tokens=is_ours
        )
        if is_ours:
            model.cache_type = PortableKVCache
        if wants_kernels:
            _note_slowness(*changed)
    with reading(f"the weights in {folder}"):
        mx.eval(model.parameters())
    keep_in_memory()
    return Runner(model, traits), tokenizer


def from_mlx_lm(model: Any, tokenizer: Any) -> tuple[Runner, Tokenizer]:
    """Wrap the model and tokenizer from `mlx_lm.load`, so that they work like those from `load`."""
    check_mlx_lm_objects(model, tokenizer, "from_mlx_lm")
    require_mlx_lm("from_mlx_lm")
    from prompt_lookup.runners.mlx_lm.loading import wrap_pair

    return wrap_pair(model, tokenizer)


def check_mlx_lm_objects(model: object, tokenizer: object, function: str) -> None:
    if isinstance(model, Runner | str | Path) or isinstance(tokenizer, Tokenizer):
        raise InputError(
            f"{function} takes the model and the tokenizer that mlx_lm.load returned; with ours, "
            "or with a name, call prompt_lookup.generate"
        )


@cache  # warn only once, even if a draft model is loaded too
def _note_slowness(*files: str) -> None:
    names = " and ".join(files)
    has_source = all(map(model_code.has_source, files))
    cause = f"You have changed {names}" if has_source else f"The source of {names} is missing"
    logging.getLogger(__name__).warning(
        f"{cause}, so MLX runs the model as written, as with --pure-mlx. That is slower than our "
        "CPU kernels, which fit only the original code."
    )


def locate_any(name: str | Path | None) -> Path:
    """Return the folder of a model that one of the back ends can run."""
    return locate(name, fallback=_require_mlx_lm_support)


def _require_mlx_lm_support(folder: Path, error: UnknownArchitectureError) -> None:
    """Raise the error, unless mlx-lm is installed and supports the architecture."""
    if not find_spec("mlx_lm"):
        raise error
    require_mlx_lm(f"the {error.what}")
    from prompt_lookup.runners.mlx_lm.loading import check_architecture

    check_architecture(folder, error)


def load_draft_model(
    name: str | Path, tokenizer: Any, dtype: str | None = None, pure_mlx: bool = False
) -> Runner | TranslatedModel:
    """Load a draft model. `tokenizer` is the target model's tokenizer, from us or from mlx-lm."""
    if not isinstance(tokenizer, Tokenizer) and hasattr(tokenizer, "save_pretrained"):
        require_mlx_lm("a tokenizer of mlx-lm's")
        from prompt_lookup.runners.mlx_lm.loading import our_tokenizer

        tokenizer = our_tokenizer(None, tokenizer)
    check_tokenizer(tokenizer)
    model, own_tokenizer = load(name, dtype, pure_mlx)
    check_draft_model(model)
    if own_tokenizer.vocabulary == tokenizer.vocabulary:
        return model
    return TranslatedModel(model, own_tokenizer, tokenizer)
