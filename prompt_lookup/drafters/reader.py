"""Run a draft model over a text that grows at its end, and remember the logits near that end."""

from collections.abc import Sequence

import numpy as np

from prompt_lookup.core.caches import Checkpointed
from prompt_lookup.core.errors import InputError
from prompt_lookup.core.logits import Logits
from prompt_lookup.core.target import Target, check_model, common_prefix

_MOST_UNREAD = 16  # if a question has more tokens to read than this, they are prefilled first
_MOST_GUESSES = 256  # the room that is left in the context for guesses


def check_draft_model(model: Target) -> None:
    check_model(model)
    if not model.takes_drafts:
        raise InputError(
            "this model cannot be a draft model: its cache cannot go back, so it would reread the "
            "whole text after each wrong guess; use another, such as SmolLM2-135M-Instruct"
        )


class Reader:
    """Answers the question "what follows the text and these guesses?" with a row of logits.

    The text is certain, and the guesses are not. Only tokens that the model has not yet confirmed
    are compared or copied, so a question takes no longer as the text grows, apart from attention.
    """

    def __init__(self, model: Target) -> None:
        check_draft_model(model)
        self._model = model
        self._context = model.args.max_position_embeddings
        self._cache = model.make_cache()
        self._checkpointed = self._cache if isinstance(self._cache, Checkpointed) else None
        self._text: list[int] = []
        self._fed: list[int] = []  # the tokens in the cache
        self._agreed = 0  # this many of them are known to be the start of the text
        self._rows: dict[int, tuple[Logits, int]] = {}  # the row after each length of `_fed`

    @property
    def unread(self) -> int:
        """The number of tokens that the model must read before it can answer."""
        return len(self._text) - self._common([])

    def start(self, text: Sequence[int]) -> None:
        """Begin a new text and read it. The prefix that it shares with the last one is reused."""
        self._text = []
        self._agreed = 0
        self._rows = {}
        self.extend(text)
        shared = min(self._common([]), max(len(self._text) - 1, 0))
        self._prefill(self._go_back(shared, []), n_left=1)

    def extend(self, tokens: Sequence[int]) -> None:
        """Add to the text. If it outgrows the model's context, only its end is kept."""
        self._text += self._in_vocabulary(tokens)
        if len(self._text) > self._context - min(self._context // 4, _MOST_GUESSES):
            self._text = self._text[-(self._context // 2) :]
            self._agreed = 0

    def known(self, guesses: Sequence[int]) -> np.ndarray | None:
        """Return the logits after the guesses, if an earlier pass has computed them."""
        length = len(self._text) + len(guesses)
        if length not in self._rows or self._common(self._in_vocabulary(guesses)) < length:
            return None
        logits, row = self._rows[length]
        return logits.row(row) if logits.finite else None

    def ask(self, guesses: Sequence[int], ahead: Sequence[int] = ()) -> np.ndarray | None:
        """Return the logits after the guesses, or None if they do not fit or the model overflows.

        `ahead` is a draft for the draft model. It is fed in the same pass, so that where it turns
        out to be right, the answer to the next question is already known.
        """
        length = len(self._text) + len(guesses)
        if not 0 < length <= self._context:
            return None
        tail = self._in_vocabulary([*guesses, *ahead])[: self._context - len(self._text)]
        common = self._common(tail)
        if common < length or length not in self._rows:
            unread = self._go_back(min(common, length - 1), tail)
            if length - len(self._fed) > _MOST_UNREAD:
                unread = self._prefill(unread, len(self._text) + len(tail) - length + 1)
            self._feed(unread)
        return self.known(guesses)

    def _in_vocabulary(self, tokens: Sequence[int]) -> list[int]:
        """Models that share a tokenizer may still pad their vocabularies to different sizes."""
        last = self._model.args.vocab_size - 1
        return [min(token, last) for token in tokens]

    def _common(self, tail: list[int]) -> int:
        """Return how many tokens in the cache agree with the text followed by `tail`."""
        start = self._agreed
        fed = self._fed[start:]
        common = start + common_prefix(fed, self._text[start : start + len(fed)] + tail)
        self._agreed = min(common, len(self._text))
        return common

    def _go_back(self, length: int, tail: list[int]) -> list[int]:
        """Truncate the cache, and return the tokens of the text and of `tail` that it lacks."""
        self._cache.truncate(length)
        length = self._cache.offset  # a recurrent cache may have to go back further
        del self._fed[length:]
        self._agreed = min(self._agreed, length)
        self._rows = {n: row for n, row in self._rows.items() if len(self._text) <= n <= length}
        if self._checkpointed:
            self._checkpointed.hold(len(self._text) - 1)
        return self._text[length:] + tail[max(length - len(self._text), 0) :]

    def _prefill(self, tokens: list[int], n_left: int) -> list[int]:
        """Feed all but the last `n_left` tokens without their logits, and return the remaining
        tokens.
        """
        end = max(len(tokens) - n_left, 0)
        self._cache.reserve(len(self._fed) + end)
        for start in range(0, end, self._model.prefill_step):
            chunk = tokens[start : min(start + self._model.prefill_step, end)]
            self._model(chunk, self._cache, last_only=True)
            self._cache.keep(range(len(chunk)))
            self._fed += chunk
        self._cache.reserve(0)  # the prompt is over, so `keep` need not wait for the device
        return tokens[end:]

    def _feed(self, tokens: list[int]) -> None:
        start = len(self._fed)
        if self._checkpointed:  # such a cache saves a checkpoint only during a prefill
            logits = Logits(self._model(tokens, self._cache))
        else:
            positions = start + np.arange(len(tokens))
            chain = np.tri(len(tokens), dtype=bool)
            logits = Logits(self._model(tokens, self._cache, positions, chain))
        self._cache.keep(range(len(tokens)))
        self._fed += tokens
        self._rows |= {start + row + 1: (logits, row) for row in range(len(tokens))}
