"""Let a model draft for a target with another vocabulary. They share only the text's bytes.

    reply so far     " a photos"          target tokens " a", " photos"
    re-encoded       " a", " photos"      the draft model's tokens, which may be cut elsewhere
    draft model      " a" -> " photosynthesis" 0.6, or " photos" 0.1 and then "," 0.9
    translated       "yn" 0.6, "," 0.09   the next target token of each; then they are normalized

The text may end inside one of the draft model's tokens, as " photos" is inside " photosynthesis".
So the rows before the last are read too, for the longer tokens. This is called token healing.
"""

import codecs
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from prompt_lookup.chat.retemplate import retemplated
from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.core.target import Target
from prompt_lookup.drafters.reader import Reader

_HEALED = 3  # this many of the last tokens may be the start of one longer token
_CANDIDATES = 12  # tokens that are translated from each row
_NEGLIGIBLE = 0.05  # a row is skipped if it could add only this share to what has been found
_LONGEST_WORD = 64  # bytes; text with no spaces is settled in pieces of about half this size
_UNLISTED = -30.0  # the logit of a target token that no candidate begins with


class TranslatedModel:
    """A draft model with another vocabulary, and the tables that all its replies share."""

    def __init__(self, model: Target, tokenizer: Tokenizer, target: Tokenizer) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.target = target
        spellings = tokenizer.token_bytes
        ids = sorted((i for i in spellings if i < model.args.vocab_size), key=spellings.__getitem__)
        self._sorted_ids = np.array(ids)
        self._sorted_spellings = [spellings[i] for i in ids]
        self.target_tokens = cache(self._target_tokens)

    def longer_than(self, start: bytes) -> np.ndarray:
        """Return the draft model's tokens that begin with these bytes and go on."""
        low = bisect_left(self._sorted_spellings, start + b"\x00")
        high = bisect_left(self._sorted_spellings, start + b"\xff")
        return self._sorted_ids[low:high]

    def _target_tokens(self, token: int) -> dict[int, int]:
        """Spell a token of the draft model in the target's tokens, keyed by their byte offsets."""
        offsets = {}
        offset = 0
        for piece in encode_fragment(self.target, self.tokenizer.token_bytes.get(token, b"")):
            offsets[offset] = piece
            offset += len(self.target.spelling(piece))
        return offsets


class Translator:
    """Has the methods of a `Reader`, but takes the target's ids and returns the target's logits."""

    def __init__(self, pair: TranslatedModel) -> None:
        self._pair = pair
        self._reader = Reader(pair.model)
        self._last_word = b""  # the end of the text, whose tokens may still change

    @property
    def unread(self) -> int:
        return self._reader.unread

    def start(self, text: Sequence[int]) -> None:
        ids, rest = retemplated(text, self._pair.target, self._pair.tokenizer)
        self._last_word = rest
        self._reader.start(ids + self._settle())

    def extend(self, tokens: Sequence[int]) -> None:
        self._last_word += self._spelled(tokens)
        self._reader.extend(self._settle())

    def known(self, guesses: Sequence[int]) -> np.ndarray | None:
        return self._healed(self._encoded(guesses), self._reader.known)

    def ask(self, guesses: Sequence[int], ahead: Sequence[int] = ()) -> np.ndarray | None:
        ids = self._encoded(guesses)
        longer = self._encoded([*guesses, *ahead])
        fed = longer if longer[: len(ids)] == ids else ids
        return self._healed(ids, lambda start: self._reader.ask(start, fed[len(start) :]))

    def _spelled(self, tokens: Sequence[int]) -> bytes:
        return b"".join(map(self._pair.target.spelling, tokens))

    def _encoded(self, guesses: Sequence[int]) -> list[int]:
        return encode_fragment(self._pair.tokenizer, self._last_word + self._spelled(guesses))

    def _settle(self) -> list[int]:
        """Encode all but the last word, and return those ids. No later text can change them."""
        text = self._last_word
        before_last_word = re.match(rb".*\S(?= )", text, re.DOTALL)
        cut = before_last_word.end() if before_last_word else 0
        if len(text) - cut > _LONGEST_WORD:
            cut = len(text) - _LONGEST_WORD // 2
            cut -= len(_split_unfinished(text[:cut])[1])
        self._last_word = text[cut:]
        return encode_fragment(self._pair.tokenizer, text[:cut])

    def _healed(
        self, ids: list[int], row_after: Callable[[list[int]], np.ndarray | None]
    ) -> np.ndarray | None:
        """Sum the probabilities of the ways in which the draft model could go on from `ids`."""
        pair = self._pair
        found: dict[int, float] = {}
        weight = 1.0  # the probability of `ids[:n]`, from the first row that is read
        for n in range(max(len(ids) - _HEALED, 0), len(ids) + 1):
            written = b"".join(map(pair.tokenizer.spelling, ids[n:]))
            candidates = pair.longer_than(written)
            if not len(candidates) and not found:
                continue
            if weight < _NEGLIGIBLE * sum(found.values()):
                break
            if (logits := row_after(ids[:n])) is None:
                return None
            probs = np.exp(logits - logits.max())
            probs *= weight / probs.sum()
            for token in _likeliest(probs, candidates if written else None):
                # The target has already ended a token after `written`. If its own spelling of this
                # candidate has no boundary there, then it is not writing this candidate.
                if (piece := pair.target_tokens(token).get(len(written))) is not None:
                    found[piece] = found.get(piece, 0.0) + float(probs[token])
            weight = float(probs[ids[n]]) if n < len(ids) else 0.0
        if not (total := sum(found.values())):
            return None
        translated = np.full(pair.target.codec.size, _UNLISTED, np.float32)
        translated[list(found)] = np.log(np.array(list(found.values())) / total + 1e-12)
        return translated


def _likeliest(probs: np.ndarray, among: np.ndarray | None) -> list[int]:
    if among is None:
        among = np.flatnonzero(probs > probs.max() / 1000)
    if len(among) > _CANDIDATES:
        among = among[np.argpartition(probs[among], -_CANDIDATES)[-_CANDIDATES:]]
    return among.tolist()


def _split_unfinished(data: bytes) -> tuple[str, bytes]:
    """Return the whole characters, and the bytes of a last character that is cut short."""
    text, used = codecs.utf_8_decode(data, "ignore", False)
    return text, data[used:]


def encode_fragment(tokenizer: Tokenizer, data: bytes) -> list[int]:
    """Encode bytes from the middle of a text, which may begin or end inside a character."""
    middle = data.lstrip(bytes(range(0x80, 0xC0)))  # UTF-8's continuation bytes
    text, unfinished = _split_unfinished(middle)
    ids: list[int] = []
    # SentencePiece adds a space at the start of a text, so we encode something else first. A digit
    # can merge only with digits, and a newline cannot merge with those.
    for anchor in "0\n" if text else "":
        before = tokenizer.encode(anchor, bos=False)
        both = tokenizer.encode(anchor + text, bos=False)
        if both[: len(before)] == before:
            ids = both[len(before) :]
            break
    return (
        _by_byte(tokenizer, data[: len(data) - len(middle)]) + ids + _by_byte(tokenizer, unfinished)
    )


def _by_byte(tokenizer: Tokenizer, data: bytes) -> list[int]:
    return [tokenizer.byte_tokens[byte] for byte in data if byte in tokenizer.byte_tokens]
