"""Guess with a smaller model, of the same vocabulary or another."""

from collections.abc import Sequence

import numpy as np

from prompt_lookup.core.sampling import Sampler
from prompt_lookup.core.target import Target
from prompt_lookup.decoder import Draft, Drafter, Step
from prompt_lookup.drafters.index import NgramIndex
from prompt_lookup.drafters.reader import Reader
from prompt_lookup.drafters.translation import TranslatedModel, Translator

AnyDraftModel = Target | TranslatedModel


class SmallModel:
    """A draft model that follows one reply, and picks tokens as that reply's sampler would."""

    def __init__(self, model: AnyDraftModel, sampler: Sampler | None) -> None:
        self.reader = Translator(model) if isinstance(model, TranslatedModel) else Reader(model)
        self._sampler = sampler or Sampler()
        self._history: list[int] = []

    def start(self, history: Sequence[int]) -> None:
        self._history = list(history)
        self.reader.start(history)

    def extend(self, tokens: Sequence[int]) -> None:
        self._history += tokens
        self.reader.extend(tokens)

    def sampler_for(self, of_the_reply: Sampler) -> Sampler:
        """Return the reply's sampler if possible, so that both models draw the same random numbers.

        A user's subclass may keep state, so calling it for a guess could change the reply.
        """
        if type(of_the_reply) is Sampler:
            self._sampler = of_the_reply
        return self._sampler

    def pick(self, logits: np.ndarray, guesses: Sequence[int], sampler: Sampler) -> int:
        history = self._history
        length = len(history)
        history += guesses  # in place, because a copy would take longer as the reply grows
        try:
            if sampler.penalises:  # the target may have padding ids that the draft model lacks
                return sampler(logits, np.minimum(history, len(logits) - 1).tolist())
            return int(sampler(logits, history))
        finally:
            del history[length:]


class ModelDrafter(Drafter):
    """Classic speculative decoding: the small model writes the whole draft.

    It samples as the reply does. `sampler` is used only if the reply's sampler is your own
    subclass.
    """

    def __init__(
        self, model: AnyDraftModel, n_draft: int | None = None, sampler: Sampler | None = None
    ) -> None:
        self._n_draft = 3 if n_draft is None else n_draft
        self._small = SmallModel(model, sampler)
        self._index = NgramIndex((2,))

    def propose(self) -> Draft:
        sampler = self._small.sampler_for(self.pass_limits.sampler)
        size = min(self._n_draft, self.pass_limits.depth)
        guesses: list[int] = []
        while len(guesses) < size:
            ahead = self._looked_up(guesses, size - len(guesses) - 1)
            if (logits := self._small.reader.ask(guesses, ahead)) is None:
                break
            guesses.append(self._small.pick(logits, guesses, sampler))
        return Draft(guesses, origins=["draft model"] * len(guesses))

    def _looked_up(self, guesses: list[int], n: int) -> list[int]:
        """Draft `n` tokens for the small model, from the latest match of the last two tokens."""
        places = self._index.after((self.tokens[-2:] + guesses)[-2:])
        return self._index.tokens[places[-1] : places[-1] + n] if places else []

    def on_start(self, history: Sequence[int]) -> None:
        self._index.update(history)
        self._small.start(history)  # it reads the prompt now, so that this counts as prompt time

    def on_step(self, step: Step) -> None:
        self._index.extend(step.tokens)
        self._small.extend(step.tokens)
