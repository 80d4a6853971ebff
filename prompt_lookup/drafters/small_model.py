"""Guess with a smaller model of the same vocabulary."""

from collections.abc import Sequence

from prompt_lookup.core.errors import InputError
from prompt_lookup.core.sampling import Sampler
from prompt_lookup.core.target import Target
from prompt_lookup.decoder import Draft, Drafter, Step
from prompt_lookup.extensions.decoder import ExtendedDecoder


class SmallDecoder(ExtendedDecoder):
    def __init__(self, model: Target, sampler: Sampler | None) -> None:
        super().__init__(model, Drafter(), sampler)

    def continued(
        self, text: Sequence[int], n: int, sampler: Sampler | None = None, n_guessed: int = 0
    ) -> list[Step]:
        """Up to `n` plain steps after a text whose last `n_guessed` tokens are guesses.

        With the reply's `sampler`, both models draw the same random numbers, and so agree more. But
        a user's own kind may keep state, so calling that for a guess could change the reply.
        """
        if type(sampler) is Sampler:
            self.sampler = sampler
        self.last_cache.held = len(text) - n_guessed - 1
        # Models that share a tokenizer may still pad their vocabularies to different sizes.
        last = self.model.args.vocab_size - 1
        text = text if max(text) <= last else [min(token, last) for token in text]
        try:
            return list(self.steps(text, n))
        except InputError:  # its context is full, or it overflowed; the large model goes on alone
            return []


class ModelDrafter(Drafter):
    """Classic speculative decoding: the small model writes the whole draft.

    It samples as the reply does. `sampler` counts only if the reply's is of a kind of your own.
    """

    def __init__(
        self, model: Target, n_draft: int | None = None, sampler: Sampler | None = None
    ) -> None:
        self._n_draft = 3 if n_draft is None else n_draft
        self._decoder = SmallDecoder(model, sampler)

    def propose(self) -> Draft:
        limits = self.pass_limits
        steps = self._decoder.continued(
            self.tokens, min(self._n_draft, limits.depth), limits.sampler
        )
        return Draft([step.tokens[0] for step in steps], origins=["draft model"] * len(steps))

    def on_start(self, history: Sequence[int]) -> None:
        self._decoder.continued(history, 1)  # so that reading the prompt counts as prompt time
