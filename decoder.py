"""Prompt lookup decoding: guess the next tokens, check them all in one pass, keep what matches.

A pass over a few tokens costs little more than a pass over one, because both read every weight
once. So each pass is fed the last token, as row 0, and then a draft of what may follow it.
A draft is a tree: each guess names the row that it follows, so one pass can try several endings.

    draft = Draft(tokens=[jumps, over, a, the], parents=[0, 1, 2, 2])

    row       0       1       2       3       4
    fed       fox     jumps   over    a       the     the last token, and four guesses
    follows   -       row 0   row 1   row 2   row 2   "a" and "the" are rivals
    picked    jumps   over    the     cat     lazy    the model's own choice after each row

    step = Step(draft, rows=[0, 1, 2, 4], tokens=[jumps, over, the, lazy])

The picks lead from row 0 through rows 1, 2 and 4, so this pass yields "jumps over the lazy".
Every token that comes out is the model's own pick. The draft only decides how many come at once.

Below are the lookup, the tree's mask, the rule for accepting, the loop, and the decoder.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from time import perf_counter

import numpy as np

from prompt_lookup.core.ahead import running_ahead
from prompt_lookup.core.drafter import Draft, Drafter, Limits, Step
from prompt_lookup.core.last_cache import LastCache, one_reply_at_a_time
from prompt_lookup.core.logits import Logits
from prompt_lookup.core.ngrams import IndexedDrafter
from prompt_lookup.core.proposals import begin_reply, report_step, usable_draft, use_the_wait
from prompt_lookup.core.sampling import Constraint, Sampler, is_greedy
from prompt_lookup.core.target import Cache, Target, checked_prompt


class PromptLookup(IndexedDrafter):
    """The original rule: find the last few tokens earlier in the text, and copy what followed.

    `main.py --drafter lookup` runs it. The base class keeps a dictionary from each n-gram to the
    places that come after it, so that a long text needs no search.
    """

    def __init__(
        self,
        n_draft: int = 10,
        ngram_max: int = 3,
        ngram_min: int = 1,
        short_tail: bool = False,  # accept a match that has fewer than `n_draft` tokens after it
        most_recent: bool = False,  # take the latest match, and not the first
    ) -> None:
        super().__init__(ngram_max, ngram_min)
        self.n_draft = n_draft
        self.short_tail = short_tail
        self.most_recent = most_recent

    def propose(self) -> Draft:
        for text in (self.text_index, self.sources):  # the prompt and reply, then any --draft-from
            for n in self.ngram_sizes:  # the longest first
                ngram = self.tokens[-n:]
                places = text.after(ngram)
                for place in reversed(places) if self.most_recent else places:
                    guesses = text.tokens[place : place + self.n_draft]
                    if self.short_tail or len(guesses) == self.n_draft:
                        origins = self.origins(text, place, len(guesses))  # only for --trace
                        return Draft(guesses, matched=len(ngram), origins=origins)
        return Draft()


def tree_mask(draft: Draft) -> np.ndarray:
    """(rows, rows): each row sees itself and whatever its parent sees."""
    mask = np.eye(len(draft.tokens) + 1, dtype=bool)
    for row, parent in enumerate(draft.parents, 1):
        mask[row] |= mask[parent]
    return mask


def tree_depths(mask: np.ndarray) -> np.ndarray:
    """(rows,): how many other rows each one sees. Rival guesses have the same depth."""
    return mask.sum(axis=1) - 1


def accepted_path(
    draft: Draft, pick: Callable[[int, list[int]], int], eos_ids: Collection[int]
) -> tuple[list[int], list[int]]:
    """Follow the model's picks down the draft. Returns the rows on that path, and the picks.

    `pick(row, kept)` is the model's choice after `row`, which the tokens `kept` have led to.
    """
    rows = [0]
    kept: list[int] = []
    while True:
        token = pick(rows[-1], kept)
        kept.append(token)
        row = draft.child(rows[-1], token)  # the row that guessed this very token here, if any
        if row is None or token in eos_ids:
            return rows, kept
        rows.append(row)


class Generation:
    """One reply, and the steps that make it. Between passes, the cache lacks only its last token.

    That is because a token is picked by one pass, and fed by the next.
    """

    def __init__(
        self,
        model: Target,
        cache: Cache,
        prompt: list[int],
        max_tokens: int,
        drafter: Drafter,
        sampler: Sampler,
        grammar: Constraint | None = None,
    ) -> None:
        self.model = model
        self.cache = cache
        self.cached_tokens = cache.offset  # the start of the prompt may be there already
        self.prefill_step = model.prefill_step
        self.drafter = drafter
        self.sampler = sampler
        self.grammar_state = grammar.start(model) if grammar else None
        self.tokens = list(prompt)  # the prompt, and then the reply so far
        self.prompt_length = len(prompt)
        self.end = min(len(prompt) + max_tokens, model.args.max_position_embeddings)

    @property
    def in_prefill(self) -> bool:
        return len(self.tokens) == self.prompt_length

    @property
    def finished(self) -> bool:
        ended = not self.in_prefill and self.tokens[-1] in self.model.eos_ids
        return ended or len(self.tokens) >= self.end

    def prefill(self) -> Iterator[Step | None]:
        """Feed the prompt, and yield None after each chunk. Its last row gives the first token."""
        began = perf_counter()
        self.cache.reserve(self.prompt_length)
        while self.cache.offset < self.prompt_length:
            start = self.cache.offset
            chunk = self.tokens[start : start + self.prefill_step]
            logits = self.model(chunk, self.cache, last_only=True)
            self.drafter.on_prefill(self.tokens)
            self.cache.keep(range(len(chunk)))
            yield None
        step = self.accept(Draft(), Logits(logits))
        step.seconds = perf_counter() - began
        begin_reply(self.drafter, self.tokens)
        yield step

    def limits(self) -> Limits:
        room = self.end - len(self.tokens) - 1  # the pass adds one token that is no guess
        return Limits.of(self.model, room, self.grammar_state, self.sampler)

    def draft(self) -> Draft:
        """Step 1: ask the drafter, and leave out each guess that this pass cannot check."""
        self.drafter.pass_limits = self.limits()
        return usable_draft(self.drafter.propose(), self.drafter)

    def verify(self, draft: Draft) -> Logits:
        """Step 2: feed the last token, as row 0, and all the guesses in one pass."""
        tokens = [self.tokens[-1], *draft.tokens]
        mask = tree_mask(draft)
        positions = self.cache.offset + tree_depths(mask)
        return self.forward(tokens, positions, mask)

    def forward(self, tokens: list[int], positions: np.ndarray, mask: np.ndarray) -> Logits:
        """Start the model. The engine overrides this, to put several replies in one pass."""
        values = self.model(tokens, self.cache, positions, mask)  # (rows, vocabulary)
        logits = Logits(values, self.drafter.n_likeliest)  # reading them waits for the device
        use_the_wait(self, len(tokens))
        return logits

    def accept(self, draft: Draft, logits: Logits) -> Step:
        """Step 3: the text gains the guesses that the model would have made, and one token more."""
        if draft.tokens and not logits.finite:  # a guess overflowed, and may spoil the other rows
            return self.accept(Draft(), self.verify(Draft()))
        rows, tokens = accepted_path(draft, partial(self.pick, logits), self.model.eos_ids)
        self.tokens += tokens
        if self.grammar_state:
            self.grammar_state.advance(tokens)
        return Step(draft, rows, tokens, logits)

    def pick(self, logits: Logits, row: int, kept: list[int]) -> int:
        """The token after `row`, chosen just as plain decoding would after the tokens `kept`."""
        logits.require_finite()
        if is_greedy(self.sampler) and not self.grammar_state:
            return logits.best[row]
        scores = logits.row(row)
        if self.grammar_state:
            scores = self.grammar_state.masked(scores, kept)
        return int(self.sampler(scores, self.tokens + kept))

    def rewind(self, step: Step) -> None:
        """Step 4: the pass wrote every row to the cache, but only the accepted ones may stay."""
        self.cache.keep(step.rows)

    def report(self, step: Step, seconds: float) -> None:
        """Show the drafter the new tokens, and the time that its draft cost."""
        step.seconds = seconds
        report_step(self.drafter, step)


def decode(generation: Generation) -> Iterator[Step | None]:
    """The loop, which every reply runs. It yields each pass's step, and None while one is due."""
    yield from generation.prefill()
    while not generation.finished:
        began = perf_counter()
        draft = generation.draft()  # 1. Guess the next tokens.
        logits = generation.verify(draft)  # 2. Check them all in one pass.
        yield None  # MLX is still at work, so the caller can print, or turn to other replies.
        step = generation.accept(draft, logits)  # 3. Keep the matched prefix, and one token more.
        generation.rewind(step)  # 4. Drop the other rows from the cache.
        generation.report(step, perf_counter() - began)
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
        self.last_cache = LastCache()

    @one_reply_at_a_time
    def steps(
        self,
        prompt: Sequence[int],
        max_tokens: int = 256,
        on_wait: Callable[[Generation], None] = lambda generation: None,
    ) -> Iterator[Step]:
        """Yield the prompt's pass, and then each later pass. Call `on_wait` while one is due."""
        prompt = checked_prompt(prompt, self.model)
        if max_tokens < 1:
            return
        cache = self.last_cache.take(self.model, prompt)
        generation = Generation(
            self.model, cache, prompt, max_tokens, self.drafter, self.sampler, self.grammar
        )
        steps = decode(running_ahead(generation))  # on a GPU, a pass with no guesses starts early
        for step in self.last_cache.track(generation, steps):
            if step is None:
                on_wait(generation)
            else:
                yield step

    @one_reply_at_a_time
    def generate(self, prompt: Sequence[int], max_tokens: int = 256) -> Iterator[int]:
        """Yield the reply's ids, without the final EOS."""
        for step in self.steps(prompt, max_tokens):
            for token in step.tokens:
                if token not in self.model.eos_ids:
                    yield token
