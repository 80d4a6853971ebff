"""Find a Hugging Face repo's complete copy in the hub's cache, or download what it lacks.

A copy is complete if it holds every file that we need from the repo's listing at that commit. We
record the listing whenever the hub gives it, so a complete copy is used without any network.
"""

import json
import logging
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from threading import Thread
from typing import Any

from prompt_lookup.core.errors import InputError
from prompt_lookup.loading.config import FP8_REFUSAL, UnknownArchitectureError, read_config
from prompt_lookup.loading.files import (
    CONFIG_FILES,
    TOKENIZER_FILES,
    WEIGHT_FILES,
    refuse_other_formats,
    weight_files,
)
from prompt_lookup.system.cache_folder import cache_path, fetch, store
from prompt_lookup.system.files import matching, read_json

_SMALL_FILES = (*CONFIG_FILES, *TOKENIZER_FILES, "vocab.json", "merges.txt")
_VOCABULARIES = ("tokenizer.json", "tokenizer.model*", "tekken.json", "vocab.json")
_LISTING_SECONDS = 10
# Raises an error to refuse the model.
Fallback = Callable[[Path, UnknownArchitectureError], None] | None
_log = logging.getLogger(__name__)


def repo_folder(repo: str, weights: bool, fallback: Fallback) -> Path:
    current, *older = _snapshots(repo)
    if current and _is_complete(current, weights):
        return current
    # If the weights are here, complete that commit. A newer one may need all of them again.
    revision = current.name if current and _can_run(current, weights) else None
    try:
        listing = _listing(repo, revision)
    except InputError as error:
        copies = list(filter(None, [current, *older]))
        for folder in copies:
            if _is_complete(folder, weights):
                return folder
        for folder in copies:
            if _can_run(folder, weights) and not fetch(_record_of(folder)):
                _log.warning(f"The cached copy may lack some settings, but is used: {error}")
                return folder
        raise
    return _download(repo, revision, listing, weights, fallback)


def _snapshots(repo: str) -> list[Path | None]:
    """Return the main branch's snapshot or None, and then those of no branch, the newest first."""
    # The hub's client is slow to import, so we follow the layout that it documents for its cache.
    from huggingface_hub import constants

    root = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}").expanduser().resolve()
    with suppress(OSError, ValueError):  # the download will report any problem with that folder
        main = root / "refs" / "main"
        named = {ref.read_text() for ref in matching(root / "refs", "**/*")}
        older = [folder for folder in root.glob("snapshots/*") if folder.name not in named]
        older.sort(key=lambda folder: -folder.stat().st_mtime)
        return [root / "snapshots" / main.read_text() if main.exists() else None, *older]
    return [None]


def _record_of(folder: Path) -> Path:
    return cache_path("listings", folder.resolve())


def _needed(names: Collection[str]) -> tuple[list[str], list[str]]:
    """Return the small files in a listing, and one copy of the weights."""

    def like(*patterns: str) -> list[str]:
        return [x for x in names if "/" not in x and any(fnmatchcase(x, p) for p in patterns)]

    return like(*_SMALL_FILES), next(filter(None, map(like, WEIGHT_FILES)), [])


def _is_complete(folder: Path, weights: bool) -> bool:
    if not _can_run(folder, weights):
        return False
    if recorded := fetch(_record_of(folder)):
        small, large = _needed(json.loads(recorded))
    else:  # another tool made this copy, so assume that the repo has each kind of file
        has_template = "chat_template" in read_json(folder / "tokenizer_config.json")
        small = ["tokenizer_config.json", "generation_config.json"]
        small += [] if has_template else ["chat_template.jinja"]
        large = []
    return all((folder / name).is_file() for name in small + (large if weights else []))


def _can_run(folder: Path, weights: bool) -> bool:
    """Return True if the folder has a config, a vocabulary and, if asked, every shard."""
    if not (matching(folder, "config.json", "params.json") and matching(folder, *_VOCABULARIES)):
        return False
    files = weight_files(folder)
    return not weights or (bool(files) and all(file.is_file() for file in files))


def _listing(repo: str, revision: str | None) -> Any:
    import huggingface_hub as hub

    with _explaining(repo):
        return hub.model_info(repo, revision=revision, timeout=_LISTING_SECONDS)


def _download(
    repo: str, revision: str | None, listing: Any, weights: bool, fallback: Fallback
) -> Path:
    names = [file.rfilename for file in listing.siblings or ()]
    small, large = _needed(names)
    if not small or (weights and not (large and {"config.json", "params.json"} & {*small})):
        refuse_other_formats(repo, names)
    if not small:
        raise InputError(f"{repo} has no config.json or params.json; name a model's repo")
    folder = _fetch(repo, revision, small, bars=False)
    store(_record_of(folder), json.dumps(names).encode())
    if not weights:
        return folder

    # Refuse an unsupported model before fetching gigabytes of it.
    try:
        read_config(folder)
        if listing.safetensors and any(x.startswith("F8") for x in listing.safetensors.parameters):
            raise InputError(FP8_REFUSAL)
    except UnknownArchitectureError as error:
        if not fallback:
            raise
        fallback(folder, error)
    for name in large:
        if not (folder / name).is_file():
            _log.info(f"Downloading {name} of {repo}")
            _fetch(repo, folder.name, [name], bars=_log.isEnabledFor(logging.INFO))
    return folder


def _fetch(repo: str, revision: str | None, names: list[str], bars: bool) -> Path:
    """Download the files together, and return their folder.

    Each gets a daemon thread, so that a signal can end the program at once. `snapshot_download`
    would wait for its threads, and a download in native code would not notice the signal.
    """
    import huggingface_hub as hub
    from huggingface_hub.utils import tqdm

    class Hidden(tqdm):
        def __init__(self, *args: Any, **settings: Any) -> None:
            super().__init__(*args, **settings | {"disable": True})

    def download(name: str, result: Future[str]) -> None:
        try:
            bar = None if bars else Hidden
            result.set_result(hub.hf_hub_download(repo, name, revision=revision, tqdm_class=bar))
        except BaseException as error:
            result.set_exception(error)

    results = {name: Future[str]() for name in names}
    for arguments in results.items():
        Thread(target=download, args=arguments, daemon=True).start()
    with _explaining(repo):
        paths = [_awaited(result) for result in results.values()]
    return Path(paths[0]).parent


def _awaited(result: Future[str]) -> str:
    """Return a download's result.

    Wait in short steps, as a signal may be delivered to another thread.
    """
    while not wait([result], timeout=0.2).done:
        pass
    return result.result()


@contextmanager
def _explaining(repo: str) -> Iterator[None]:
    """Turn the failures of the hub's client into errors with a cause and a remedy."""
    from huggingface_hub import constants, errors

    try:
        yield
    except errors.HFValidationError as error:
        raise InputError(f"{repo} is neither a folder nor a valid repo id: {error}") from error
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
                "fix that, or set HF_HOME to another folder"
            ) from error
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:100]
        raise InputError(
            f"cannot download {repo} ({cause}); check the name and the network, "
            "or give a local folder"
        ) from error
