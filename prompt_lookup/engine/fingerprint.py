"""Hash everything that determines a reply. Stored work is reused only if the hash matches.

It covers every file of the model, any change to model.py, and the settings that the caller gives.
It leaves out our version and the machine, so that a batch can resume after an upgrade.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

from prompt_lookup.core.errors import InputError
from prompt_lookup.core.runner import Runner
from prompt_lookup.runners import model_code
from prompt_lookup.system.cache_folder import cache_path, fetch, store
from prompt_lookup.system.files import stamp


def fingerprint(model: Runner, settings: Mapping[str, object]) -> bytes:
    facts = {
        "files": sorted(_digest(path).hex() for path in model.traits.files),
        "code": {name: model_code.digests()[name] for name in model_code.changed_files()},
        "settings": sorted(settings.items()),
    }
    for path, loaded in model.traits.files.items():
        # The new file's digest would be attached to the old weights' results.
        if stamp(path) != loaded:
            raise InputError(f"{path} changed while the model was loading; try again")
    return hashlib.sha256(json.dumps(facts).encode()).digest()


def _digest(path: Path) -> bytes:
    """Return a file's hash.

    Hashing gigabytes takes seconds, so it is cached until the file changes.
    """
    if not (digest := fetch(kept := cache_path("digests", *stamp(path)))):
        hasher = hashlib.sha256()
        with open(path, "rb") as file:
            while chunk := file.read(2**22):
                hasher.update(chunk)
        store(kept, digest := hasher.digest())
    return digest
