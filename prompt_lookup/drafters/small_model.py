"""Guess with a smaller model of the same vocabulary."""

from collections.abc import Sequence
from typing import Any, cast

from prompt_lookup.core.drafter import Draft, Drafter, Step
from prompt_lookup.core.errors import InputError
from prompt_lookup.core.sampling import Sampler
from prompt_lookup.core.target import Target
from prompt_lookup.decoder import PromptLookupDecoder


class _Rewindable:
    """The draft model. It tells a cache that forgets how far back it may have to go."""

    def __init__(self, model: Target) -> None:
        self.model = model
        self.certain = 0  # the length of the text that is no guess

    def __getattr__(self, name: str) -> Any:
        if name == "model" or name.startswith("__"):  # as while it is being copied
            raise AttributeError(name)
        return getattr(self.model, name)

    def __call__(self, tokens: Sequence[int], cache: Any, *rest: Any, **named: Any) -> Any:
        if hasattr(cache, "hold"):
            cache.hold(self.certain - 1)
        return self.model(tokens, cache, *rest, **named)


def new_decoder(model: Target, sampler: Sampler | None) -> PromptLookupDecoder:
    return PromptLookupDecoder(cast(Target, _Rewindable(model)), Drafter(), sampler)


def continued(
    decoder: PromptLookupDecoder, text: Sequence[int], n: int, n_guessed: int = 0
) -> list[Step]:
    """Up to `n` plain steps. The decoder rewinds its own cache to where `text` differs.

    The last `n_guessed` tokens of the text are themselves guesses.
    """
    cast(_Rewindable, decoder.model).certain = len(text) - n_guessed
    # Models that share a tokenizer may still pad their vocabularies to different sizes.
    last = decoder.model.args.vocab_size - 1
    text = text if max(text) <= last else [min(token, last) for token in text]
    try:
        return list(decoder.steps(text, n))
    except InputError:  # its context is full, or it overflowed; the large model goes on alone
        return []


def imitate(decoder: PromptLookupDecoder, sampler: Sampler) -> None:
    """Sample as the reply does. Both models then draw the same random numbers, and agree more.

    A user's own kind of sampler may keep state, so calling it for a guess could change the reply.
    """
    if type(sampler).__module__ == Sampler.__module__:
        decoder.sampler = sampler


class ModelDrafter(Drafter):
    """Classic speculative decoding: the small model writes the whole draft.

    It samples as the reply does. `sampler` counts only if the reply's is of a kind of your own.
    """

    def __init__(
        self, model: Target, n_draft: int | None = None, sampler: Sampler | None = None
    ) -> None:
        self._n_draft = 3 if n_draft is None else n_draft
        self._decoder = new_decoder(model, sampler)

    def propose(self) -> Draft:
        imitate(self._decoder, self.pass_limits.sampler)
        steps = continued(self._decoder, self.tokens, min(self._n_draft, self.pass_limits.depth))
        return Draft([step.tokens[0] for step in steps])

    def on_start(self, history: Sequence[int]) -> None:
        continued(self._decoder, history, 1)  # so that reading the prompt counts as prompt time
