"""Turn a model's name into a local folder, downloading one copy of its weights if need be."""

import logging
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from prompt_lookup.core.errors import InputError
from prompt_lookup.loading.config import UnknownArchitectureError, read_config
from prompt_lookup.loading.files import (
    CONFIG_FILES,
    TOKENIZER_FILES,
    WEIGHT_FILES,
    refuse_other_formats,
    weight_files,
)
from prompt_lookup.loading.swap import recover
from prompt_lookup.system.cache_folder import cache_path, fetch, store
from prompt_lookup.system.files import matching, read_json
from prompt_lookup.system.machine import has_gpu

_SMALL_FILES = (*CONFIG_FILES, *TOKENIZER_FILES, "vocab.json", "merges.txt")
_VOCABULARIES = ("tokenizer.json", "tokenizer.model*", "tekken.json")
Fallback = Callable[[Path, UnknownArchitectureError], None] | None  # it raises to refuse
_log = logging.getLogger(__name__)


def default_model() -> str:
    if Path("mlx_model").exists():
        return "./mlx_model"
    if has_gpu():
        return "mlx-community/Mistral-7B-Instruct-v0.3-4bit"
    return "HuggingFaceTB/SmolLM2-360M-Instruct"


def locate(name: str | Path | None, weights: bool = True, fallback: Fallback = None) -> Path:
    """The folder `name`, or the cached copy of the Hugging Face repo `name`.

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

    if not (folder := _cached(repo, weights)):
        return _download(repo, weights, fallback)
    if not _has_small_files(folder):  # a download was cut short, or another tool made it
        try:
            return _fetch_small_files(repo, revision=folder.name)
        except InputError as error:
            if not matching(folder, *_VOCABULARIES):
                raise
            _log.info(f"The cached copy may lack some settings, and is used as it is: {error}")
    return folder


def _cached(repo: str, weights: bool) -> Path | None:
    """A complete copy is used without asking the network, so that offline runs start at once."""
    # The hub's client is slow to import, so we follow the layout that it documents for its cache.
    from huggingface_hub import constants

    root = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")
    with suppress(OSError, ValueError):  # the download will say what is wrong with that folder
        folder = root / "snapshots" / (root / "refs" / "main").read_text()
        if any((folder / name).is_file() for name in ("config.json", "params.json")):
            files = weight_files(folder)
            if not weights or (files and all(file.exists() for file in files)):
                return folder
    return None


def _has_small_files(folder: Path) -> bool:
    """Many repos have no generation config or template, so each download notes what there was."""
    if not matching(folder, *_VOCABULARIES):
        return False
    if names := fetch(cache_path("snapshots", folder)).decode().split():
        return all((folder / name).exists() for name in names)
    settings = read_json(folder / "tokenizer_config.json")
    has_template = "chat_template" in settings or (folder / "chat_template.jinja").exists()
    return bool(settings) and has_template and (folder / "generation_config.json").exists()


def _fetch_small_files(repo: str, **options: Any) -> Path:
    folder = _fetch(repo, *_SMALL_FILES, bars=False, **options)
    names = [path.name for path in matching(folder, *_SMALL_FILES)]
    store(cache_path("snapshots", folder), " ".join(names).encode())
    return folder


def _download(repo: str, weights: bool, fallback: Fallback) -> Path:
    from huggingface_hub import errors, utils

    try:
        utils.validate_repo_id(repo)
    except errors.HFValidationError as error:
        raise InputError(f"{repo} is no folder, and not a valid repo id: {error}") from error
    folder = _fetch_small_files(repo)
    if not weights:
        return folder
    if not matching(folder, "config.json", "params.json"):
        _refuse_by_listing(repo)
    try:
        read_config(folder)  # refuse an unsupported model before fetching gigabytes of it
    except UnknownArchitectureError as error:
        if not fallback:
            raise
        fallback(folder, error)
    _log.info(f"Downloading {repo}")
    for pattern in WEIGHT_FILES:
        if weight_files(folder := _fetch(repo, pattern, bars=_log.isEnabledFor(logging.INFO))):
            return folder
    _refuse_by_listing(repo)
    return folder


def _refuse_by_listing(repo: str) -> None:
    """The repo lacks the files that we fetch, so name the format of those that it has."""
    from huggingface_hub import list_repo_files

    try:
        names = list_repo_files(repo)
    except Exception:  # then the refusal will be a more general one
        return
    refuse_other_formats(repo, names)


def _fetch(repo: str, *patterns: str, bars: bool, **options: Any) -> Path:
    from huggingface_hub import constants, errors, snapshot_download, utils

    class Hidden(utils.tqdm):
        def __init__(self, *args: Any, **settings: Any) -> None:
            super().__init__(*args, **settings | {"disable": True})

    options |= {"allow_patterns": list(patterns), "ignore_patterns": ["*/*"]}  # * matches a slash
    try:
        return Path(snapshot_download(repo, tqdm_class=None if bars else Hidden, **options))
    except errors.GatedRepoError as error:
        raise InputError(
            f"{repo} is gated; accept its terms on huggingface.co, then run `hf auth login`"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise InputError(
            f"model {repo} not found; check the name, or run `hf auth login` if it is private"
        ) from error
    except Exception as error:  # the HTTP client's own errors share no base class with these
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            raise InputError(
                f"cannot write to the cache folder {constants.HF_HUB_CACHE} ({error.strerror}); "
                "mend that, or set HF_HOME to another folder"
            ) from error
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:100]
        raise InputError(
            f"cannot download {repo} ({cause}); check the name and the network, "
            "or give a local folder"
        ) from error
