"""decoder.py's loop, with every effect that a caller can observe in the same order as in mlx-lm.

Before mlx-lm yields a token, it has fed that token to the cache, and has called the logits
processors and the sampler for the next one. So here a token is yielded during the pass that feeds
it.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from time import perf_counter
from typing import Any, NamedTuple, cast

import mlx.core as mx

from prompt_lookup.core.logits import Logits
from prompt_lookup.core.sampling import Sampler
from prompt_lookup.core.target import Cache, Target
from prompt_lookup.decoder import Draft, Drafter, Step, matching_row
from prompt_lookup.extensions.ahead import AheadGeneration
from prompt_lookup.runners.mlx_lm.callers_cache import CallersCache

# A token, the logprobs that it was picked from, and whether it was a guess.
Output = tuple[int, mx.array, bool]


class _Draw(NamedTuple):
    """One sampled token. The arrays are on the device, and may not have been computed yet."""

    token: mx.array
    logprobs: mx.array
    text: mx.array  # the caller's prompt and the reply up to this token, for logits processors

    def wait(self) -> int:
        return cast(int, self.token.item())


class MlxLmGeneration(AheadGeneration):
    def __init__(
        self,
        model: Target,
        cache: Cache,
        prompt: list[int],
        max_tokens: int,
        drafter: Drafter,
        options: Mapping[str, Any],
    ) -> None:
        self._callers = cache if isinstance(cache, CallersCache) else None
        earlier = self._callers.text.tokens if self._callers else []
        super().__init__(model, cache, earlier + prompt, max_tokens, drafter, Sampler())
        if self._callers:
            self._callers.text.tokens = self.tokens  # the next call drafts from these tokens
        self._their_sampler = options.get("sampler") or (lambda x: mx.argmax(x, axis=-1))
        self._processors = options.get("logits_processors") or ()
        self._on_progress: Callable[[int, int], None] | None
        self._on_progress = options.get("prompt_progress_callback")
        # The token of row 0, and then the picks of the pass so far.
        self._draws = [_Draw(mx.array(prompt[-1:]), mx.array([]), mx.array(prompt))]
        self._away = 0.0  # the time spent in the caller's code during this pass

    def outputs(self) -> Iterator[Output]:
        for step in self.run():
            if step is None:
                yield from self._outputs_of_pass(*self.current)
        last = self.verify(Draft())  # mlx-lm feeds the last token too
        yield next(self._outputs_of_pass(Draft(), last))

    def lazy_pick(self, logits: Logits) -> mx.array:
        return self._draws[-1].token.reshape(())

    def prefill(self) -> Iterator[Step]:
        """Feed the prompt in mlx-lm's chunks, which leave the last token to a pass of its own."""
        self._before_chunk()
        for step in super().prefill():
            if step is not None:
                yield step
            elif self.cache.offset < self.prompt_length:
                self._before_chunk()

    def _before_chunk(self) -> None:
        self._report_progress()
        before_last = self.prompt_length - 1 - self.cache.offset
        self.prefill_step = max(min(self.model.prefill_step, before_last), 1)

    def _report_progress(self) -> None:
        if self._on_progress:
            start = self.cached_tokens
            self._on_progress(self.cache.offset - start, self.prompt_length - start)

    def _outputs_of_pass(self, draft: Draft, logits: Logits) -> Iterator[Output]:
        """Yield the token of row 0, and then each accepted guess."""
        row: int | None = 0
        while row is not None:
            fed = self._draws[-1]
            if self._callers and row:
                self._callers.show(row + 1)
            picked = self._draw(logits, row)
            if len(self.tokens) == self.prompt_length + 1 and not row:
                self._report_progress()
            left = perf_counter()
            yield fed.wait(), fed.logprobs, row > 0
            if row:  # the device is busy during the first token anyway
                self._away += perf_counter() - left
            if not (draft.tokens and logits.finite) or (
                self._callers and self._callers.was_touched
            ):
                return
            token = picked.wait()
            row = None if token in self.model.eos_ids else matching_row(draft, row, token)

    def _draw(self, logits: Logits, row: int) -> _Draw:
        scores = logits.on_device(row)[None]
        text = self._draws[-1].text
        for processor in self._processors:
            scores = processor(text, scores)
        logprobs = scores - mx.logsumexp(scores, keepdims=True)
        token = self._their_sampler(logprobs)
        text = mx.concatenate([text, token]) if self._processors else text
        draw = _Draw(token, logprobs.squeeze(0), text)
        mx.async_eval(*draw)  # so that any thread can read the logprobs
        self._draws.append(draw)
        return draw

    def pick(self, logits: Logits, row: int, kept: list[int]) -> int:
        if len(self._draws) == 1:  # the prefill, or a pass that was run again
            self._draw(logits, row)
        logits.require_finite()
        return self._draws[1 + len(kept)].wait()

    def accept(self, draft: Draft, logits: Logits) -> Step:
        if draft.tokens and not logits.finite:  # the pass will be run again, with no guesses
            del self._draws[1:]
            step = super().accept(draft, logits)
        # only the tokens already yielded remain valid
        elif self._callers and self._callers.was_touched:
            step = super().accept(Draft(draft.tokens[: len(self._draws) - 2]), logits)
            step = replace(step, draft=draft)
        else:
            step = super().accept(draft, logits)
        del self._draws[:-1]
        return step

    def report(self, step: Step, seconds: float) -> None:
        super().report(step, seconds - self._away)
        self._away = 0.0
