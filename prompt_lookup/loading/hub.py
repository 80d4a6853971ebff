"""Turn a model's name into a local folder, downloading one copy of its weights if necessary."""

import logging
import re
from pathlib import Path

from prompt_lookup.core.errors import InputError
from prompt_lookup.loading.download import Fallback, repo_folder
from prompt_lookup.loading.files import refuse_other_formats
from prompt_lookup.loading.swap import recover
from prompt_lookup.system.machine import has_gpu

_log = logging.getLogger(__name__)


def default_model() -> str:
    if Path("mlx_model").exists():
        return "./mlx_model"
    if has_gpu():
        return "mlx-community/Mistral-7B-Instruct-v0.3-4bit"
    return "HuggingFaceTB/SmolLM2-360M-Instruct"


def locate(name: str | Path | None, weights: bool = True, fallback: Fallback = None) -> Path:
    """Return the folder `name`, or the cached copy of the Hugging Face repo `name`.

    A repo that model.py cannot run is refused before its weights are fetched, unless `fallback`
    accepts it.
    """
    if name is None:
        name = default_model()
        _log.info(f"Using {name}; --model chooses another.")
    path = Path(name).expanduser()
    if path.is_dir():
        recover(path)
        return path
    refuse_other_formats(name, [path.name] if path.exists() or path.suffix == ".gguf" else [])
    if path.exists():
        raise InputError(f"{name} is a file; name the folder that holds the model")
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", repo := str(name)):
        raise InputError(f"model {name} not found; give a folder, or a repo id like owner/name")
    return repo_folder(repo, weights, fallback)
