"""Prompt lookup decoding: guess the next tokens, check them all in one pass, keep what matches.

A forward pass over a few tokens costs little more than a pass over one, because both read every
weight once. So each pass is fed the last token, as row 0, and then a draft of what may follow it.
A draft is a tree: each guess names the row that it follows, so one pass can try several endings.

    draft = Draft(tokens=[jumps, over, a, the], parents=[0, 1, 2, 2])

    row       0       1       2       3       4
    fed       fox     jumps   over    a       the     the last token, and four guesses
    follows   -       row 0   row 1   row 2   row 2   "a" and "the" are alternatives
    picked    jumps   over    the     cat     lazy    the model's own choice after each row

    step = Step(draft, rows=[0, 1, 2, 4], tokens=[jumps, over, the, lazy])

The picks lead from row 0 through rows 1, 2 and 4, so this pass yields "jumps over the lazy".
Every token that comes out is the model's own pick. The draft only decides how many come at once.

This file is the whole algorithm, and it runs by itself. Start at the loop, `Generation.run`.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property, partial
from time import perf_counter
from typing import Any

import numpy as np

from prompt_lookup.core.limits import Limits  # tells a drafter how many guesses fit in a pass
from prompt_lookup.core.logits import Logits  # .row(i) is a row of logits, and .best[i] its argmax
from prompt_lookup.core.ranges import check_ngram_sizes  # requires 1 <= ngram_min <= ngram_max
from prompt_lookup.core.sampling import Sampler  # sampler(row of logits, text) returns a token
from prompt_lookup.core.target import Target  # the type of a model, such as model.py's Mistral

END_OF_SOURCE = -1  # No model has this id, so a guess that runs past a source is never accepted.


@dataclass
class Draft:
    """A tree of guesses. Row 0 is the last token, and row i + 1 is the guess `tokens[i]`."""

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)  # the row that each guess follows
    # The other fields are only displayed, by --explain and --trace.
    _: KW_ONLY
    # The probability that each guess is accepted.
    probabilities: list[float] = field(default_factory=list)
    matched: int = 0  # the length of the n-gram that was found
    reason: str = field(default="", compare=False)  # why the drafter guessed, or did not
    origins: Sequence[Any] = field(default=(), compare=False)  # where each guess came from
    # Each size's (tokens, cost).
    sizing: Sequence[tuple[float, float]] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        if len(self.parents) == 0:  # a chain: each guess follows the one before it
            self.parents = [row for row, _ in enumerate(self.tokens)]


@dataclass
class Step:
    """The result of one pass. All of `tokens` but the last were guessed by the draft."""

    draft: Draft
    rows: list[int]  # the path through the draft that was accepted
    tokens: list[int]  # the model's pick after each of those rows
    output: Logits | None = field(default=None, repr=False, compare=False)
    seconds: float = field(default=0.0, compare=False)  # the time of the pass, drafting included
    shared: bool = field(default=False, compare=False)  # other replies were batched into the pass

    @property
    def logits(self) -> np.ndarray | None:
        """The float32 logits of every row, (rows, vocabulary). A replay has none."""
        return None if self.output is None else np.asarray(self.output)


class Drafter:
    """The base class guesses nothing, which is plain decoding. To guess, override `propose`."""

    pass_limits = Limits()  # `Generation` sets this before each call of `propose`

    @cached_property
    def tokens(self) -> list[int]:
        """The prompt and the reply so far. `Generation` keeps this up to date."""
        return []

    def propose(self) -> Draft:
        """Guess what follows `tokens`. A wrong guess costs time, and never changes the reply."""
        return Draft()

    def on_start(self, history: Sequence[int]) -> None:
        """Called when a reply begins, with its prompt and its first token."""

    def on_step(self, step: Step) -> None:
        """Called after each later pass. `tokens` already ends with `step.tokens`."""

    def add_source(self, tokens: Sequence[int]) -> None:
        """Add text to copy from, which the model never sees."""


def places_after(ngram: list[int], text: np.ndarray) -> np.ndarray:
    """Scan the text for the n-gram, and return the position of each token that follows it."""
    n = len(ngram)
    # A match needs a token after it, so the text's own end is excluded.
    n_starts = max(len(text) - n, 0)
    matches = np.ones(n_starts, dtype=bool)
    for i, token in enumerate(ngram):
        matches &= text[i : i + n_starts] == token
    return np.flatnonzero(matches) + n


class PromptLookup(Drafter):
    """Find the last few tokens earlier in the text, and guess that the same ones follow again."""

    def __init__(
        self,
        n_draft: int = 10,
        ngram_max: int = 3,
        ngram_min: int = 1,
        short_tail: bool = False,  # use a match that has fewer than `n_draft` tokens after it
        most_recent: bool = False,  # use the latest match, and not the first
    ) -> None:
        check_ngram_sizes(ngram_max, ngram_min)
        self.n_draft = n_draft
        self.ngram_sizes = range(ngram_max, ngram_min - 1, -1)  # the longest first
        self.short_tail = short_tail
        self.most_recent = most_recent
        self.text = np.array([], dtype=int)  # `tokens` as an array, which NumPy can scan quickly
        self.sources = np.array([], dtype=int)

    def propose(self) -> Draft:
        reason = "the last tokens have no earlier match"
        for text in (self.text, self.sources):
            for n in self.ngram_sizes:
                ngram = self.tokens[-n:]
                places = places_after(ngram, text)
                if len(places) > 0 and not self.short_tail:
                    reason = f"every match has fewer than {self.n_draft} tokens after it"
                    places = places[places + self.n_draft <= len(text)]
                if len(places) > 0:
                    place = int(places[-1] if self.most_recent else places[0])
                    guesses = text[place : place + self.n_draft].tolist()
                    copied = range(place, place + len(guesses))
                    origins = copied if text is self.text else ["source"] * len(guesses)
                    return Draft(guesses, matched=len(ngram), origins=origins)
        return Draft(reason=reason)

    def on_start(self, history: Sequence[int]) -> None:
        self.text = np.array(history, dtype=int)

    def on_step(self, step: Step) -> None:
        self.text = np.append(self.text, np.array(step.tokens, dtype=int))

    def add_source(self, tokens: Sequence[int]) -> None:
        self.sources = np.concatenate([self.sources, [*tokens, END_OF_SOURCE]], dtype=int)


def tree_mask(draft: Draft) -> np.ndarray:
    """Return the attention mask, (rows, rows): a row sees itself and all that its parent sees."""
    mask = np.eye(len(draft.tokens) + 1, dtype=bool)
    for row, parent in enumerate(draft.parents, 1):
        mask[row] |= mask[parent]
    return mask


def tree_depths(mask: np.ndarray) -> np.ndarray:
    """Return the number of ancestors of each row. Alternative guesses have the same depth."""
    return mask.sum(axis=1) - 1


def matching_row(draft: Draft, parent: int, token: int) -> int | None:
    """Return the row that guessed `token` after the row `parent`, or None if no guess was right."""
    for row, guess in enumerate(draft.tokens, 1):
        if guess == token and draft.parents[row - 1] == parent:
            return row
    return None


def accepted_path(
    draft: Draft, pick: Callable[[int, list[int]], int], eos_ids: Collection[int]
) -> tuple[list[int], list[int]]:
    """Follow the model's picks down the draft. Return the rows on that path, and the picks.

    `pick(row, kept)` is the model's choice after `row`, given the tokens `kept` in this pass.
    """
    rows = [0]
    kept: list[int] = []
    while True:
        token = pick(rows[-1], kept)
        kept.append(token)
        row = matching_row(draft, rows[-1], token)
        if row is None or token in eos_ids:
            return rows, kept
        rows.append(row)


class Generation:
    """One reply in progress.

    A token is picked by one pass and fed by the next. So between passes, the KV cache holds all
    of `tokens` but the last.
    """

    def __init__(
        self,
        model: Target,
        cache: Any,  # such as model.py's KVCache; `cache.offset` is the number of tokens it holds
        prompt: Sequence[int],
        max_tokens: int,
        drafter: Drafter,
        sampler: Sampler,
    ) -> None:
        self.model = model
        self.cache = cache
        self.drafter = drafter
        self.sampler = sampler
        self.tokens = list(prompt)  # the prompt, and then the reply so far
        self.prompt_length = len(prompt)
        self.cached_tokens: int = cache.offset  # the start of the prompt may be cached already
        self.prefill_step = model.prefill_step  # the most prompt tokens to feed in one pass
        self.end = min(len(prompt) + max_tokens, model.args.max_position_embeddings)

    def run(self) -> Iterator[Step | None]:
        """The loop. Yield a `Step` for each pass, and None whenever MLX is busy computing one."""
        yield from self.prefill()
        while not self.finished:
            began = perf_counter()
            draft = self.draft()  # 1. Guess the next tokens.
            logits = self.verify(draft)  # 2. Check them all in one pass.
            yield None  # While MLX computes, the caller can print or turn to other replies.
            step = self.accept(draft, logits)  # 3. Keep the matched prefix, and one token more.
            self.rewind(step)  # 4. Drop the other rows from the cache.
            self.report(step, perf_counter() - began)
            yield step

    @property
    def in_prefill(self) -> bool:
        return len(self.tokens) == self.prompt_length

    @property
    def finished(self) -> bool:
        ended = not self.in_prefill and self.tokens[-1] in self.model.eos_ids
        return ended or len(self.tokens) >= self.end

    def prefill(self) -> Iterator[Step | None]:
        """Feed the prompt in chunks. Its last row gives the reply's first token."""
        began = perf_counter()
        self.cache.reserve(self.prompt_length)
        while self.cache.offset < self.prompt_length:
            start = self.cache.offset
            chunk = self.tokens[start : start + self.prefill_step]
            last_row = self.forward_prompt(chunk)
            self.cache.keep(range(len(chunk)))
            yield None
        step = self.accept(Draft(), Logits(last_row))
        step.seconds = perf_counter() - began
        self.drafter.tokens[:] = self.tokens  # a copy, so that no drafter can change the reply
        self.drafter.on_start(list(self.tokens))
        yield step

    def forward_prompt(self, chunk: list[int]) -> Any:
        """Run the model on a chunk of the prompt, and return the logits of its last row only."""
        return self.model(chunk, self.cache, last_only=True)

    def limits(self) -> Limits:
        room = self.end - len(self.tokens) - 1  # the pass adds one token that is not a guess
        return Limits(depth=room, sampler=self.sampler)

    def draft(self) -> Draft:
        """Step 1: ask the drafter for its guesses."""
        self.drafter.pass_limits = self.limits()
        return self.drafter.propose()

    def verify(self, draft: Draft) -> Logits:
        """Step 2: feed the last token, as row 0, and all the guesses in one pass."""
        tokens = [self.tokens[-1], *draft.tokens]
        mask = tree_mask(draft)
        positions = self.cache.offset + tree_depths(mask)
        return self.forward(tokens, positions, mask)

    def forward(self, tokens: list[int], positions: np.ndarray, mask: np.ndarray) -> Logits:
        """Start the pass. MLX is lazy, so only reading the logits waits for the result.

        When --batch or --serve has several replies running, one joint pass replaces this call.
        """
        return Logits(self.model(tokens, self.cache, positions, mask))  # (rows, vocabulary)

    def accept(self, draft: Draft, logits: Logits) -> Step:
        """Step 3: append the guesses that the model would have made itself, and one token more."""
        rows, tokens = accepted_path(draft, partial(self.pick, logits), self.model.eos_ids)
        room = self.end - len(self.tokens)  # the token limit may fall inside the draft
        step = Step(draft, rows[:room], tokens[:room], logits)
        self.tokens += step.tokens
        return step

    def pick(self, logits: Logits, row: int, kept: list[int]) -> int:
        """Choose the token after `row`, just as plain decoding would after the tokens `kept`."""
        if self.sampler.is_greedy:
            return logits.best[row]
        return int(self.sampler(logits.row(row), self.tokens + kept))

    def rewind(self, step: Step) -> None:
        """Step 4: the pass wrote every row to the cache, but only the accepted ones may stay."""
        self.cache.keep(step.rows)

    def report(self, step: Step, seconds: float) -> None:
        """Tell the drafter the new tokens, and how long the pass took."""
        step.seconds = seconds
        self.drafter.tokens.extend(step.tokens)
        self.drafter.on_step(step)


class PromptLookupDecoder:
    """Generates replies to prompts, with one `Generation` for each.

    main.py and the Python API run the subclass `ExtendedDecoder`, which adds input checks, JSON
    schemas and cache reuse. It calls every method in this file, so your changes here show there.
    """

    generation_class: Callable[..., Generation] = Generation

    def __init__(
        self, model: Target, drafter: Drafter | None = None, sampler: Sampler | None = None
    ) -> None:
        self.model = model
        self.drafter = PromptLookup() if drafter is None else drafter
        self.sampler = sampler or Sampler()  # greedy by default

    def make_cache(self, prompt: Sequence[int]) -> Any:
        """Return an empty KV cache. A subclass may return one that holds the prompt's start."""
        return self.model.make_cache()

    def steps(
        self,
        prompt: Sequence[int],
        max_tokens: int = 256,
        on_wait: Callable[[Generation], None] | None = None,
    ) -> Iterator[Step]:
        """Yield a `Step` for each pass. `on_wait` is called while MLX is busy computing one."""
        if max_tokens < 1:
            return
        cache = self.make_cache(prompt)
        generation = self.generation_class(
            self.model, cache, prompt, max_tokens, self.drafter, self.sampler
        )
        for step in generation.run():
            if step is not None:
                yield step
            elif on_wait:
                on_wait(generation)

    def generate(self, prompt: Sequence[int], max_tokens: int = 256) -> Iterator[int]:
        """Yield the reply's token ids, without the final EOS."""
        for step in self.steps(prompt, max_tokens):
            for token in step.tokens:
                if token not in self.model.eos_ids:
                    yield token
