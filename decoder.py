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

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from copy import copy, deepcopy
from functools import partial
from time import perf_counter
from typing import Any

from prompt_lookup import proposals
from prompt_lookup.draft import BOUNDARY, Draft, Drafter, Limits, Step, ngram_sizes, tree_mask
from prompt_lookup.sampling import Constraint, Sampler, is_greedy
from prompt_lookup.target import Logits, Target, checked_prompt, common_prefix, wait_for

Progress = Callable[[int, int], None]  # called with the prompt's tokens read, and those to read
KEY_LENGTH = 3  # a longer n-gram is found by its last three tokens, which saves memory


class _Text:
    """Some tokens, and a dictionary from each short n-gram to the places that come after it."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.places: dict[tuple[int, ...], list[int]] = {}

    def extend(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            place = len(self.tokens)
            for n in range(1, min(KEY_LENGTH, place) + 1):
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
        self._n_draft, self._sizes = n_draft, ngram_sizes(ngram_max, ngram_min)
        self._least_tail, self._most_recent = 1 if short_tail else n_draft, most_recent
        self._conversation, self._sources = _Text(), _Text()

    def propose(self) -> Draft:
        for text in (self._conversation, self._sources):
            for n in self._sizes:  # the longest first
                ngram = self.tokens[-n:]
                places = text.places.get(tuple(ngram[-KEY_LENGTH:]), [])
                for place in reversed(places) if self._most_recent else places:
                    has_tail = place + self._least_tail <= len(text.tokens)
                    if has_tail and place >= n and text.tokens[place - n : place] == ngram:
                        return Draft(text.tokens[place : place + self._n_draft], matched=n)
        return Draft()

    def on_start(self, history: Sequence[int]) -> None:
        if list(history[: len(self._conversation.tokens)]) != self._conversation.tokens:
            self._conversation = _Text()  # this is another conversation
        self._conversation.extend(history[len(self._conversation.tokens) :])

    def on_step(self, step: Step) -> None:
        self._conversation.extend(step.tokens)

    def add_source(self, tokens: Sequence[int]) -> None:
        self._sources.extend([*tokens, BOUNDARY])


def accept(
    draft: Draft, pick: Callable[[int, list[int]], int], eos_ids: Collection[int]
) -> tuple[list[int], list[int]]:
    """Follow the model's picks down the draft. Returns the rows on that path, and the picks.

    `pick(row, kept)` is the model's choice after `row`, which the tokens `kept` have led to.
    """
    edges = zip(draft.parents, draft.tokens, strict=True)
    row_of = {edge: row for row, edge in enumerate(edges, 1)}
    rows, kept = [0], [pick(0, [])]
    while (rows[-1], kept[-1]) in row_of and kept[-1] not in eos_ids:
        rows.append(row_of[rows[-1], kept[-1]])
        kept.append(pick(rows[-1], kept))
    return rows, kept


class Generation:
    """One reply, and all that belongs to it. It drafts and commits, but never calls the model."""

    def __init__(
        self,
        model: Target,
        prompt: Sequence[int],
        max_tokens: int,
        drafter: Drafter,
        sampler: Sampler,
        grammar: Constraint | None = None,
        earlier: "Generation | None" = None,  # it gives up its cache, for the prefix that we share
    ) -> None:
        self.tokens = checked_prompt(prompt, model)  # the prompt, and then the reply so far
        self.prompt_length = len(self.tokens)
        self.end = min(self.prompt_length + max_tokens, model.args.max_position_embeddings)
        self.model, self.drafter, self.sampler = model, drafter, sampler
        self.rules = grammar.start(model) if grammar else None  # how far the grammar has got
        if earlier and earlier.cache_is_sound:
            self.cache: Any = earlier.cache
            earlier.cache_is_sound = False
            shared = common_prefix(earlier.tokens, self.tokens[:-1])  # the last is always fed
            self.cache.truncate(min(shared, self.cache.offset))
        else:
            self.cache = model.make_cache()
        self.cache_is_sound: bool = True  # false during a pass, and for good if that is broken off

    @property
    def finished(self) -> bool:
        ended = len(self.tokens) > self.prompt_length and self.tokens[-1] in self.model.eos_ids
        return ended or len(self.tokens) >= self.end

    @property
    def nbytes(self) -> int:
        return self.cache.nbytes

    def fork(self, drafter: Drafter) -> "Generation":
        """A copy that goes its own way from here, with a drafter of its own."""
        twin, uncopied = copy(self), {id(self.model): self.model}
        twin.tokens, twin.drafter = list(self.tokens), drafter
        twin.cache, twin.rules = deepcopy((self.cache, self.rules), uncopied)
        proposals.begin_reply(drafter, twin.tokens)
        return twin

    def limits(self) -> Limits:
        room = self.end - len(self.tokens) - 1  # the pass adds one token that is no guess
        return Limits.of(self.model, room, self.rules, self.sampler)

    def draft(self) -> Draft:
        """The drafter's guesses and those that a grammar forces, without any that cannot fit."""
        limits = self.drafter.pass_limits = self.limits()
        guesses = proposals.checked_draft(self.drafter.propose(), self.drafter)
        guesses = proposals.with_forced_tokens(guesses, self.drafter, self.rules)
        return proposals.usable_guesses(guesses, limits)

    def inputs(self, draft: Draft) -> tuple[list[int], Any, Any, Any]:
        """Begin a pass: its rows' tokens, the cache, the rows' positions and their mask."""
        mask = tree_mask(draft)  # a row sees itself and the rows that lead to it
        depths = mask.sum(axis=1) - 1
        self.cache_is_sound = False
        return [self.tokens[-1], *draft.tokens], self.cache, self.cache.offset + depths, mask

    def pick(self, logits: Logits, row: int, kept: list[int]) -> int:
        """The token after `row`, chosen just as plain decoding would after the tokens `kept`."""
        logits.require_finite()
        if is_greedy(self.sampler) and not self.rules:
            return logits.best[row]
        scores = self.rules.masked(logits.row(row), kept) if self.rules else logits.row(row)
        return int(self.sampler(scores, self.tokens + kept))

    def keep(self, rows: Sequence[int]) -> None:
        """Keep these rows of the last pass in the cache, and drop its other rows."""
        self.cache.keep(rows)
        self.cache_is_sound = True

    def commit(self, step: Step) -> Step:
        """Add a pass's tokens to the text, and tell the grammar and the drafter."""
        self.tokens += step.tokens  # the only place where the text grows
        if self.rules:
            self.rules.advance(step.tokens)
        if len(self.tokens) == self.prompt_length + 1:
            proposals.begin_reply(self.drafter, self.tokens)
        else:
            proposals.report_step(self.drafter, step)
        return step


def read_prompt(model: Target, reply: Generation, most: int) -> Any:
    """Put up to `most` more tokens of the prompt in the cache. Returns the last one's logits."""
    chunk = reply.tokens[reply.cache.offset : reply.cache.offset + most]
    reply.cache.reserve(reply.prompt_length)
    reply.cache_is_sound = False
    last_row = model(chunk, reply.cache, last_only=True)
    reply.keep(range(len(chunk)))
    return last_row


def decode(model: Target, reply: Generation, progress: Progress) -> Iterator[Step]:
    """Read the prompt, which gives the first token. Then yield each pass until the reply ends."""
    began, reused = perf_counter(), reply.cache.offset
    while reply.cache.offset < reply.prompt_length:
        last_row = read_prompt(model, reply, model.prefill_step)
        progress(reply.cache.offset - reused, reply.prompt_length - reused)
    if reused < reply.prompt_length:  # a fork has its first token already
        logits = wait_for(last_row)
        first = reply.pick(logits, 0, [])
        yield reply.commit(Step(Draft(), [0], [first], logits, perf_counter() - began))

    while not reply.finished:
        # 1. Draft: guess what comes next.
        began, draft = perf_counter(), reply.draft()

        # 2. Verify: run the last token and all the guesses through the model in one pass.
        logits = wait_for(model(*reply.inputs(draft)), reply.drafter.n_likeliest)
        if draft.tokens and not logits.finite:  # a guess overflowed, and may have spoilt the rest
            draft = Draft()
            logits = wait_for(model(*reply.inputs(draft)))

        # 3. Accept the guesses that the model would have made, and one token more.
        rows, tokens = accept(draft, partial(reply.pick, logits), model.eos_ids)

        # 4. Rewind the cache to the accepted rows, and add their picks to the text. The last pick
        #    has not been fed yet, so the cache again holds every token but the last.
        reply.keep(rows)
        yield reply.commit(Step(draft, rows, tokens, logits, perf_counter() - began))


class PromptLookupDecoder:
    """Runs one reply after another, and reuses the prefix that each shares with the last."""

    def __init__(
        self,
        model: Target,
        drafter: Drafter | None = None,  # Drafter() guesses nothing, which is plain decoding
        sampler: Sampler | None = None,
        grammar: Constraint | None = None,
    ) -> None:
        self.model, self.sampler, self.grammar = model, sampler or Sampler(), grammar
        self.drafter = PromptLookup() if drafter is None else drafter
        self._last: Generation | None = None

    def generate(self, prompt: Sequence[int], max_tokens: int = 256) -> Iterator[int]:
        """Yield the reply's ids, without the final EOS."""
        for step in self.steps(prompt, max_tokens):
            yield from self._while_current(t for t in step.tokens if t not in self.model.eos_ids)

    def steps(
        self, prompt: Sequence[int], max_tokens: int = 256, progress: Progress = lambda *_: None
    ) -> Iterator[Step]:
        """Yield the prompt's pass, and then each later pass."""
        if checked_prompt(prompt, self.model) and max_tokens > 0:
            choices = self.drafter, self.sampler, self.grammar
            self._last = Generation(self.model, prompt, max_tokens, *choices, self._last)
            yield from self._while_current(decode(self.model, self._last, progress))

    def _while_current(self, items: Iterator[Any]) -> Iterator[Any]:
        """Yield the items, but refuse to go on once a later reply has taken over the cache."""
        reply = self._last
        for item in items:
            yield item
            if self._last is not reply:
                raise RuntimeError("a later generation has ended this one; use two decoders")
