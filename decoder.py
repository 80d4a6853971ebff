"""Prompt lookup decoding: guess the next tokens, check them all in one pass, keep what matches.

A pass over a few tokens costs little more than a pass over one, because both read every weight
once. So each pass is fed the last token, as row 0, and then a draft of what may follow it.
A draft is a tree: each guess names the row that it follows, so one pass can try several endings.

    row       0       1       2       3       4
    fed       fox     jumps   over    a       the     the last token, and four guesses
    follows   -       row 0   row 1   row 2   row 2   "a" and "the" are rivals
    picked    jumps   over    the     cat     lazy    the model's own choice after each row

The picks lead from row 0 through rows 1, 2 and 4, so this pass yields "jumps over the lazy".
Every token that comes out is the model's own pick. The draft only decides how many come at once.
"""

import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from importlib import import_module
from time import perf_counter
from typing import Any

import numpy as np

from prompt_lookup import proposals
from prompt_lookup.logits import Logits, ReadAsArray
from prompt_lookup.proposals import BOUNDARY, Limits
from prompt_lookup.sampling import Constraint, Sampler, draw_ahead, is_greedy
from prompt_lookup.target import Cache, Target, checked_prompt, common_prefix


@dataclass
class Draft:
    """A tree of guesses. Row 0 is the last token, and row i + 1 is the guess `tokens[i]`."""

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)  # the row that each guess follows
    probabilities: list[float] = field(default_factory=list)  # that each is kept, if known
    # The rest is only for display, by --explain and --trace.
    matched: int = 0  # how many of the last tokens were found earlier
    reason: str = field(default="", compare=False)  # a few words
    origins: list[Any] = field(default_factory=list, compare=False)  # of each guess
    sizing: Sequence[tuple[float, float]] = field(default=(), compare=False)  # (tokens, cost)

    def __post_init__(self) -> None:
        if self.parents is None or len(self.parents) == 0:  # a chain: each follows the one before
            self.parents = [row for row, _ in enumerate(self.tokens)]


@dataclass(frozen=True)
class Step:
    """What one pass did. All of `tokens` but the last were guessed by the draft."""

    draft: Draft
    rows: list[int]  # the path through the draft that was kept
    tokens: list[int]  # the model's pick after each of those rows
    logits: Any = field(default=ReadAsArray(), repr=False)  # float32, (rows fed, vocabulary)
    seconds: float = field(default=0.0, compare=False)  # drafting included
    shared: bool = field(default=False, compare=False)  # other replies had rows in the pass too


class Drafter:
    """Guesses nothing, which is plain decoding. To guess, override `propose`."""

    pass_limits = Limits()  # what the coming pass can check
    n_likeliest = 0  # how many of each row's likeliest tokens the drafter wants to learn from

    def __init__(self, ngram_sizes: Sequence[int] = ()) -> None:
        """No method here needs `super()`. `ngram_sizes` is accepted, and has no effect."""

    @cached_property
    def tokens(self) -> list[int]:
        """The prompt and the reply so far. The decoder keeps this current."""
        return []

    def propose(self) -> Draft:
        """Guess what follows `tokens`. A wrong guess costs time, and never changes the reply."""
        return Draft()

    def on_start(self, history: Sequence[int]) -> None:
        """A reply has begun. `history` is its prompt and its first token."""

    def on_step(self, step: Step) -> None:
        """A pass has checked the last draft. `tokens` already ends with `step.tokens`."""

    def add_source(self, tokens: Sequence[int]) -> None:
        """Offer text to copy from, which the model never sees."""


class _IndexedText:
    """Some tokens, and a dictionary from each short n-gram to the places that come after it."""

    KEY_LENGTH = 3  # a longer n-gram is found by its last three tokens, which saves memory

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.places: dict[tuple[int, ...], list[int]] = {}

    def extend(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            place = len(self.tokens)
            for n in range(1, min(self.KEY_LENGTH, place) + 1):
                self.places.setdefault(tuple(self.tokens[-n:]), []).append(place)
            self.tokens.append(int(token))


class PromptLookup(Drafter):
    """The original rule: find the last few tokens earlier in the text, and copy what followed."""

    def __init__(
        self,
        n_draft: int = 10,
        ngram_max: int = 3,
        ngram_min: int = 1,
        short_tail: bool = False,  # accept a match that has fewer than `n_draft` tokens after it
        most_recent: bool = False,  # take the latest match, and not the first
    ) -> None:
        self._n_draft = n_draft
        self._sizes = proposals.ngram_sizes(ngram_max, ngram_min)
        self._least_tail = 1 if short_tail else n_draft
        self._most_recent = most_recent
        self._conversation = _IndexedText()
        self.sources = _IndexedText()

    def propose(self) -> Draft:
        for text in (self._conversation, self.sources):
            for n in self._sizes:  # the longest first
                ngram = self.tokens[-n:]
                places = text.places.get(tuple(ngram[-text.KEY_LENGTH :]), [])
                for place in reversed(places) if self._most_recent else places:
                    has_tail = place + self._least_tail <= len(text.tokens)
                    if has_tail and place >= n and text.tokens[place - n : place] == ngram:
                        guesses = text.tokens[place : place + self._n_draft]
                        copied = range(place, place + len(guesses))
                        origins = ["source" if text is self.sources else at for at in copied]
                        return Draft(guesses, matched=n, origins=origins)
        return Draft()

    def on_start(self, history: Sequence[int]) -> None:
        if list(history[: len(self._conversation.tokens)]) != self._conversation.tokens:
            self._conversation = _IndexedText()  # this is another conversation
        self._conversation.extend(history[len(self._conversation.tokens) :])

    def on_step(self, step: Step) -> None:
        self._conversation.extend(step.tokens)

    def add_source(self, tokens: Sequence[int]) -> None:
        self.sources.extend([*tokens, BOUNDARY])


def tree_mask(draft: Draft) -> np.ndarray:
    """(rows, rows): each row sees itself and whatever its parent sees."""
    mask = np.eye(len(draft.tokens) + 1, dtype=bool)
    for row, parent in enumerate(draft.parents, 1):
        mask[row] |= mask[parent]
    return mask


def accept(
    draft: Draft, pick: Callable[[int, list[int]], int], eos_ids: Collection[int]
) -> tuple[list[int], list[int]]:
    """Follow the model's picks down the draft. Returns the rows on that path, and the picks.

    `pick(row, kept)` is the model's choice after `row`, which the tokens `kept` have led to.
    """
    edges = zip(draft.parents, draft.tokens, strict=True)
    row_of = {edge: row for row, edge in enumerate(edges, 1)}
    rows = [0]
    kept = [pick(0, [])]
    while (rows[-1], kept[-1]) in row_of and kept[-1] not in eos_ids:
        rows.append(row_of[rows[-1], kept[-1]])
        kept.append(pick(rows[-1], kept))
    return rows, kept


@dataclass
class Pass:
    """What the model is fed: a chunk of the prompt (prefill), or the last token and a draft."""

    tokens: list[int]
    cache: Cache
    draft: Draft | None = None  # None in prefill, whose rows form a chain
    positions: np.ndarray | None = None  # where each row stands in the text
    mask: np.ndarray | None = None  # which of the other rows each row sees
    gives_token: bool = True  # false for each chunk of a prompt but its last
    n_likeliest: int = 0  # these two say what the host will want of the logits
    reads_rows: bool = False

    @classmethod
    def of_draft(cls, last_token: int, draft: Draft, cache: Cache) -> "Pass":
        mask = tree_mask(draft)
        depths = mask.sum(axis=1) - 1  # rival guesses stand at the same position
        return cls([last_token, *draft.tokens], cache, draft, cache.offset + depths, mask)

    def run(self, model: Target) -> Logits:
        """The logits of each row; but in prefill, only those of the last."""
        if self.draft is None:
            values = model(self.tokens, self.cache, last_only=True)
        else:
            values = model(self.tokens, self.cache, self.positions, self.mask)
        return Logits(values, self.n_likeliest, self.reads_rows)


class Generation:
    """One reply's tokens. It says what to feed and what to keep, but never calls the model."""

    def __init__(
        self,
        model: Target,
        cache: Cache,  # it may hold the start of the prompt already
        prompt: list[int],
        max_tokens: int,
        drafter: Drafter,
        sampler: Sampler,
        grammar: Constraint | None = None,
    ) -> None:
        self.model = model
        self.cache = cache
        self.drafter = drafter
        self.sampler = sampler
        self.rules = grammar.start(model) if grammar else None  # how far the grammar has got
        self.tokens = list(prompt)  # the prompt, and then the reply so far
        self.prompt_length = len(prompt)
        self.end = min(len(prompt) + max_tokens, model.args.max_position_embeddings)
        self.cache_is_sound = True  # false during a pass, and for good if that is broken off
        self._overflowed = False
        self._began: float | None = None  # when the work on the next step began

    @property
    def in_prefill(self) -> bool:
        return len(self.tokens) == self.prompt_length

    @property
    def finished(self) -> bool:
        ended = not self.in_prefill and self.tokens[-1] in self.model.eos_ids
        return ended or len(self.tokens) >= self.end

    def limits(self) -> Limits:
        room = self.end - len(self.tokens) - 1  # the pass adds one token that is no guess
        return Limits.of(self.model, room, self.rules, self.sampler)

    def draft(self) -> Draft:
        """The drafter's guesses and those that a grammar forces, without any that cannot fit."""
        self.drafter.pass_limits = self.limits()
        return proposals.usable_draft(self.drafter.propose(), self.drafter, Draft)

    def pick(self, logits: Logits, row: int, kept: list[int]) -> int:
        """The token after `row`, chosen just as plain decoding would after the tokens `kept`."""
        logits.require_finite()
        if is_greedy(self.sampler) and not self.rules:
            return logits.best[row]
        scores = self.rules.masked(logits.row(row), kept) if self.rules else logits.row(row)
        return int(self.sampler(scores, self.tokens + kept))

    def commit(self, step: Step) -> Step:
        """Add a pass's tokens to the text, and tell the grammar and the drafter."""
        is_first = self.in_prefill
        self.tokens += step.tokens  # the only place where the text grows
        self.cache_is_sound = True
        if self.rules:
            self.rules.advance(step.tokens)
        if is_first:
            proposals.begin_reply(self.drafter, self.tokens)
        else:
            proposals.report_step(self.drafter, step)
        return step

    def next_pass(self, prefill_step: int) -> Pass:
        """Step 1: draft. But first the prompt goes in, `prefill_step` tokens at a time."""
        if self._began is None:
            self._began = perf_counter()
        if self.in_prefill:
            self.cache.reserve(self.prompt_length)
            start = self.cache.offset
            fed = Pass(self.tokens[start : start + prefill_step], self.cache)
            fed.gives_token = start + prefill_step >= self.prompt_length
        else:
            draft = Draft() if self._overflowed else self.draft()
            fed = Pass.of_draft(self.tokens[-1], draft, self.cache)
            fed.n_likeliest = self.drafter.n_likeliest
        fed.reads_rows = self.rules is not None or not is_greedy(self.sampler)
        self.cache_is_sound = False
        return fed

    def meanwhile(self, fed: Pass, logits: Logits) -> None:
        """While the device verifies, do what does not need the result."""
        if fed.gives_token:
            logits.start()
            proposals.use_the_wait(self.drafter, self.tokens, self.in_prefill)
            most = len(fed.tokens) if fed.draft else 1  # tokens that may come of this pass
            draw_ahead(self.sampler, len(self.tokens), most, self.model.args.vocab_size)

    def finish_pass(self, fed: Pass, logits: Logits) -> Step | None:
        """Steps 3 and 4: accept and rewind. Returns None if the pass gave no token."""
        if not fed.gives_token:
            self.cache.keep(range(len(fed.tokens)))
            self.cache_is_sound = True
            return None
        draft = fed.draft or Draft()
        self._overflowed = bool(draft.tokens) and not logits.finite
        if self._overflowed:  # a guess may have spoilt the other rows, so try again with none
            return None

        # 3. Accept the guesses that the model would have made, and one token more.
        rows, tokens = accept(draft, partial(self.pick, logits), self.model.eos_ids)

        # 4. Rewind the cache to the accepted rows; of a prompt, all are kept. The last pick has
        #    not been fed yet, so the cache again holds every token but the last.
        self.cache.keep(rows if fed.draft else range(len(fed.tokens)))

        seconds = perf_counter() - (self._began or 0.0)
        self._began = None
        return Step(draft, rows, tokens, logits, seconds)


def decode(reply: Generation, on_prefill: Callable[[], None] = lambda: None) -> Iterator[Step]:
    """The loop. It yields the prompt's pass, which gives the first token, and each later pass."""
    while not reply.finished:
        fed = reply.next_pass(reply.model.prefill_step)  # 1. Draft.
        logits = fed.run(reply.model)  # 2. Verify all the guesses in one pass.
        reply.meanwhile(fed, logits)
        step = reply.finish_pass(fed, logits)  # 3. Accept, and 4. rewind.
        if step:
            reply.commit(step)
        if fed.draft is None:
            on_prefill()
        if step:
            yield step


class PromptLookupDecoder:
    """Runs one reply after another, and reuses the prefix that each shares with the last."""

    def __init__(
        self,
        model: Target,
        drafter: Drafter | None = None,  # Drafter() guesses nothing, which is plain decoding
        sampler: Sampler | None = None,
        grammar: Constraint | None = None,
    ) -> None:
        self.model = model
        self.drafter = PromptLookup() if drafter is None else drafter
        self.sampler = sampler or Sampler()
        self.grammar = grammar
        self._last: Generation | None = None

    def generate(self, prompt: Sequence[int], max_tokens: int = 256) -> Iterator[int]:
        """Yield the reply's ids, without the final EOS."""
        for step in self.steps(prompt, max_tokens):
            yield from self._while_current(t for t in step.tokens if t not in self.model.eos_ids)

    def steps(
        self,
        prompt: Sequence[int],
        max_tokens: int = 256,
        progress: Callable[[int, int], None] = lambda done, total: None,  # of the prefill
    ) -> Iterator[Step]:
        """Yield the prompt's pass, and then each later pass."""
        ids = checked_prompt(prompt, self.model)
        if max_tokens < 1:
            return
        cache = self._cache_for(ids)
        reused = cache.offset
        reply = Generation(
            self.model, cache, ids, max_tokens, self.drafter, self.sampler, self.grammar
        )
        self._last = reply
        steps = decode(reply, lambda: progress(cache.offset - reused, len(ids) - reused))
        yield from self._while_current(steps)

    def _cache_for(self, prompt: list[int]) -> Cache:
        """The last reply's cache, cut to the prefix that it shares with this prompt."""
        last, self._last = self._last, None
        if not (last and last.cache_is_sound):
            return self.model.make_cache()
        shared = common_prefix(last.tokens, prompt[:-1])  # the last token is always fed
        last.cache.truncate(min(shared, last.cache.offset))
        return last.cache

    def _while_current(self, items: Iterator[Any]) -> Iterator[Any]:
        """Yield the items, but refuse to go on once a later reply has taken over the cache."""
        reply = self._last
        for item in items:
            yield item
            if self._last is not reply:
                raise RuntimeError("a later generation has ended this one; use two decoders")


if __name__ == "decoder":  # `import decoder` gives the package's module, and not a second copy
    sys.modules[__name__] = import_module("prompt_lookup.decoder")
