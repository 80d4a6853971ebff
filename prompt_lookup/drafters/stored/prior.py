"""Build the prior's index once for each tokenizer, and keep it between runs."""

import logging
import lzma
from importlib.resources import files
from pathlib import Path
from threading import Lock

import numpy as np

from prompt_lookup.chat.tokenizer import Tokenizer, check_tokenizer
from prompt_lookup.drafters import prior
from prompt_lookup.system.cache_folder import cache_path, fetch, store

SEPARATOR = "\f"  # separates the replies in the corpus
_TABLES = ("front", "children", "followers", "probs")
_MOST_KEPT = 4
_recent: dict[str, prior.Prior] = {}  # each takes about 25 MB and is immutable, so it is shared
_lock = Lock()
_log = logging.getLogger(__name__)


def load_prior(tokenizer: Tokenizer) -> prior.Prior:
    """Return the n-gram table of the built-in corpus, in this tokenizer's ids."""
    check_tokenizer(tokenizer)
    with _lock:
        loaded = _recent.pop(tokenizer.fingerprint, None) or _read_or_index(tokenizer)
        _recent[tokenizer.fingerprint] = loaded
        if len(_recent) > _MOST_KEPT:
            del _recent[next(iter(_recent))]
    return loaded


def _read_or_index(tokenizer: Tokenizer) -> prior.Prior:
    corpus = (files("prompt_lookup") / "data" / "corpus.txt.xz").read_bytes()
    method = Path(prior.__file__).read_bytes() + Path(__file__).read_bytes()
    path = cache_path("priors", corpus, method, tokenizer.fingerprint)
    if stored := fetch(path):
        return prior.Prior(_unpacked(stored))

    _log.info("Indexing the prior for this tokenizer, which is done only once.")
    replies = lzma.decompress(corpus).decode().split(SEPARATOR)
    ends = [] if tokenizer.eos_id is None else [tokenizer.eos_id]
    encoded = [np.array(tokenizer.encode(text, bos=False) + ends, np.int32) for text in replies]
    counted = prior.count_ngrams(np.concatenate(encoded))
    store(path, b"".join(counted[name].tobytes() for name in _TABLES))
    return prior.Prior(counted)


def _unpacked(stored: bytes) -> dict[str, np.ndarray]:
    """Return views of the tables, which are stored end to end with four bytes per number."""
    numbers = np.frombuffer(stored, np.int32)
    n = (len(numbers) - 1) // (2 + 2 * prior.FOLLOWERS)  # the number of contexts
    ends = np.cumsum([n, n + 1, n * prior.FOLLOWERS])
    tables = dict(zip(_TABLES, np.split(numbers, ends), strict=True))
    return tables | {"probs": tables["probs"].view(np.float32)}
