"""What `auto` keeps between runs: the prior's index for a tokenizer, and a machine's cost curve."""

import logging
import lzma
from contextlib import suppress
from importlib.resources import files
from io import BytesIO
from pathlib import Path

import numpy as np

from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.drafters import prior
from prompt_lookup.drafters.budget import Budget
from prompt_lookup.system.cache_folder import cache_path, fetch, store
from prompt_lookup.system.machine import hardware, versions

SEPARATOR = "\f"  # between the corpus's replies
_PERIOD = 32  # passes after which a cost curve fades and is saved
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


class RememberedBudget(Budget):
    """Starts from the curve that earlier runs learnt for this `model` on this machine."""

    def __init__(self, model: object, is_shared: bool = False) -> None:
        super().__init__(is_shared=is_shared)
        self._path, self._passes = cache_path("costs", model, hardware(), versions()), 0
        with suppress(Exception), np.load(BytesIO(fetch(self._path))) as saved:
            self.resume(saved["belief"])

    def learn(self, n: int, seconds: float) -> None:
        super().learn(n, seconds)
        self._passes += 1
        if self._passes % _PERIOD == 0:
            self.fade()
        if self._passes in (4, 8, 16) or self._passes % _PERIOD == 0:
            np.savez(packed := BytesIO(), belief=self.belief())
            store(self._path, packed.getvalue())
