"""The prior's index for a tokenizer, which is made once and then kept between runs."""

import logging
import lzma
from contextlib import suppress
from importlib.resources import files
from io import BytesIO
from pathlib import Path

import numpy as np

from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.drafters import prior
from prompt_lookup.system.cache_folder import cache_path, fetch, store

SEPARATOR = "\f"  # between the corpus's replies
_log = logging.getLogger(__name__)


def load_prior(tokenizer: Tokenizer) -> prior.Prior:
    """The n-grams of the corpus that ships with the package, in this tokenizer's ids."""
    corpus = (files("prompt_lookup") / "data" / "corpus.txt.xz").read_bytes()
    method = Path(prior.__file__).read_bytes()
    path = cache_path("priors", corpus, method, tokenizer.fingerprint)
    with suppress(Exception), np.load(BytesIO(fetch(path))) as tables:
        return prior.Prior(tables)

    _log.info("Indexing the prior for this tokenizer, which is done only once.")
    replies = lzma.decompress(corpus).decode().split(SEPARATOR)
    ends = [] if tokenizer.eos_id is None else [tokenizer.eos_id]
    encoded = [np.array(tokenizer.encode(text, bos=False) + ends, np.int32) for text in replies]
    counted = prior.count_ngrams(np.concatenate(encoded))
    np.savez(packed := BytesIO(), allow_pickle=False, **counted)
    store(path, packed.getvalue())
    return prior.Prior(counted)
