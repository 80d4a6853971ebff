"""Tell a corrected spelling from a changed word, such as "now" in place of "not"."""

import lzma
import re
from difflib import SequenceMatcher
from functools import cache, lru_cache
from importlib.resources import files

_LONG_WORD = 6  # letters; a shorter word is close to too many others


@cache
def _known_words() -> frozenset[str]:
    """Return the words of the corpus that ships for the prior."""
    corpus = lzma.decompress((files("prompt_lookup") / "data" / "corpus.txt.xz").read_bytes())
    return frozenset(re.findall(r"[^\W\d_]+", " ".join(set(corpus.decode().lower().split()))))


@lru_cache(4096)
def is_correction(old: str, new: str) -> bool:
    """Return True if `old` is not a known word, and differs from `new` by a typo or two."""
    old = old.lower()
    new = new.lower()
    if not (old.isalpha() and new.isalpha() and len(old) > 2 and abs(len(old) - len(new)) <= 2):
        return False
    if old == new:
        return True
    is_shuffled = sorted(old) == sorted(new)
    if old[0] != new[0] and not is_shuffled:  # a prefix may reverse the meaning
        return False
    same = sum(block.size for block in SequenceMatcher(None, old, new).get_matching_blocks())
    slips = max(len(old), len(new)) - same
    if slips > 2 or old in _known_words():
        return False
    return slips <= (new in _known_words()) + (len(new) >= _LONG_WORD)
