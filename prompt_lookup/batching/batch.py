"""The replies that are running. They join and leave between passes, and fail one by one.

Each is a `Generation`, as in decoder.py, and takes the same four steps. Only the second step, the
model's pass, is taken by all of them together.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from heapq import merge
from itertools import repeat
from time import perf_counter
from typing import Any

from prompt_lookup.batching.caches import Caches, is_worth_a_copy
from prompt_lookup.batching.jobs import Job
from prompt_lookup.batching.pace import Pace
from prompt_lookup.batching.shared_pass import can_share, run_together
from prompt_lookup.decoder import Generation, accept, read_prompt
from prompt_lookup.draft import Draft, Drafter, Step
from prompt_lookup.drafters.auto import AutoDrafter
from prompt_lookup.drafters.budget import MAX_GUESSES, Budget
from prompt_lookup.storage.prompts import PromptStore
from prompt_lookup.target import Target, checked_prompt, common_prefix, wait_for
from prompt_lookup.text import TextOfReply
from prompt_lookup.tokenizing.tokenizer import Tokenizer

_SPARE_TOKENS = 256  # a cache makes room for this many tokens beyond its text
_SMALLER_CHUNKS = 4  # while other replies wait, a prompt is read in chunks this much smaller


@dataclass(eq=False)
class _Running:
    job: Job
    reply: Generation
    text: TextOfReply
    prompt_seconds: float = 0.0

    @property
    def unread(self) -> int:
        """The tokens of the prompt that are not in the cache yet."""
        return max(self.reply.prompt_length - self.reply.cache.offset, 0)


class Batch:
    def __init__(
        self,
        model: Target,
        tokenizer: Tokenizer,
        new_drafter: Callable[[], Drafter],
        parallel: int,
        cache_bytes: int,
        new_budget: Callable[[int], Budget] = lambda replies: Budget(),
        prompts: PromptStore | None = None,
    ) -> None:
        self._model, self._tokenizer, self._new_drafter = model, tokenizer, new_drafter
        self._parallel, self._caches = parallel, Caches(cache_bytes)
        self._budget = cache(new_budget)  # a cost curve for each number of replies in a pass
        self._pace: dict[int, Pace] = defaultdict(Pace)  # likewise
        self._prompts = prompts
        self._admitted: list[Job] = []  # these wait for another reply to read a prefix of theirs
        self._running: list[_Running] = []

    @property
    def jobs(self) -> list[Job]:
        return [run.job for run in self._running] + self._admitted

    def has_room(self, job: Job) -> bool:
        """Whether its cache would fit beside the others. One job always has room."""
        if len(self.jobs) >= self._parallel:
            return False
        replies = [run.reply for run in self._running]
        per_token = max((r.nbytes / (len(r.tokens) + _SPARE_TOKENS) for r in replies), default=0)
        if not per_token and all(run.unread for run in self._running):
            return not self.jobs  # the first chunk of a prompt will show what a token takes
        lengths = [len(other.order.prompt_ids) for other in [*self._admitted, job]]
        lengths += [len(reply.tokens) for reply in replies]
        return per_token * sum(n + _SPARE_TOKENS for n in lengths) <= self._caches.limit

    def add(self, job: Job) -> None:
        self._admitted.append(job)

    def step(self) -> None:
        """Read one chunk of one prompt, and then run one pass for all the replies under way."""
        for run in [run for run in self._running if run.job.cancelled]:
            self._retire(run)
        self._admitted = [job for job in self._admitted if not (job.cancelled or self._start(job))]
        # If the caches have outgrown their bound, the others rest until the oldest has finished.
        is_full = sum(run.reply.nbytes for run in self._running) > self._caches.limit
        active = self._running[:1] if is_full else list(self._running)
        readers, writers = [r for r in active if r.unread], [r for r in active if not r.unread]
        if readers:
            shortest = min(readers, key=lambda run: run.unread)  # so that it answers soon
            with self._failing_alone(shortest):
                self._read(shortest, others_wait=bool(writers))
        if len(writers) > 1 and can_share(writers[0].reply):
            self._pass(writers)
        else:
            for run in writers:
                self._pass([run])

    def _start(self, job: Job) -> bool:
        """Returns False if the job should wait, because another is just reading its prefix."""
        order, replies = job.order, [run.reply for run in self._running]
        try:
            prompt = checked_prompt(order.prompt_ids, self._model)
            for other in replies:
                shared = common_prefix(other.tokens[: other.prompt_length], prompt)
                if other.cache.offset < shared and is_worth_a_copy(shared, len(other.tokens)):
                    return False
            stop, eos_ids = order.stop, self._model.eos_ids
            text = TextOfReply(self._tokenizer, eos_ids, stop, order.continues, order.grammar)
            if order.max_tokens < 1:
                job.send(text.finish())
                return True
            earlier, drafter = self._caches.take(prompt, replies)
            if drafter is None or order.prediction:
                drafter = self._new_drafter()
            if order.prediction:
                drafter.add_source(order.prediction)
                if isinstance(drafter, AutoDrafter):
                    drafter.keep_to_itself()
            choices = drafter, order.sampler, order.grammar
            reply = Generation(self._model, prompt, order.max_tokens, *choices, earlier)
            if self._prompts:
                self._prompts.restore(reply)
            job.cached_tokens = reply.cache.offset
            self._running.append(_Running(job, reply, text))
        except Exception as error:
            job.send(error)
        return True

    def _read(self, run: _Running, others_wait: bool) -> None:
        began, most = perf_counter(), self._model.prefill_step
        most = max(most // _SMALLER_CHUNKS, 1) if others_wait else most
        last_row = read_prompt(self._model, run.reply, most)
        run.prompt_seconds += perf_counter() - began
        if not run.unread:
            logits = wait_for(last_row)
            step = Step(Draft(), [0], [run.reply.pick(logits, 0, [])], logits, run.prompt_seconds)
            self._deliver(run, run.reply.commit(step))

    def _pass(self, runs: list[_Running]) -> None:
        # 1. Draft, within one budget for the whole pass.
        began, is_shared = perf_counter(), len(runs) > 1
        expected = self._share_out_rows(runs) if is_shared else None
        drafts: dict[_Running, Draft] = {}
        for run in filter(self._running.__contains__, runs):
            with self._failing_alone(run):
                drafts[run] = run.reply.draft()
        drafting = perf_counter() - began

        # 2. Verify. If the shared pass fails, each runs alone, which shows whose fault it was.
        values: dict[_Running, Any] = {}
        if len(drafts) > 1:
            with suppress(Exception):
                together = run_together(self._model, [r.reply for r in drafts], [*drafts.values()])
                values = dict(zip(drafts, together, strict=True))

        # 3. Accept, and 4. rewind, each reply for itself.
        steps: dict[_Running, Step] = {}
        for run, draft in drafts.items():
            with self._failing_alone(run):
                reply = run.reply
                own = values[run] if values else self._model(*reply.inputs(draft))
                logits = wait_for(own, reply.drafter.n_likeliest)
                if draft.tokens and not logits.finite:
                    draft = Draft()
                    logits = wait_for(self._model(*reply.inputs(draft)))
                rows, tokens = accept(draft, partial(reply.pick, logits), self._model.eos_ids)
                reply.keep(rows)
                steps[run] = Step(draft, rows, tokens, logits, shared=is_shared)

        seconds, n_guesses = perf_counter() - began, sum(len(d.tokens) for d in drafts.values())
        learning = 0.0
        for run, step in steps.items():
            with self._failing_alone(run):
                share = (1 + len(step.draft.tokens)) / (len(drafts) + n_guesses)
                began = perf_counter()
                run.reply.commit(step.timed(seconds * share))
                learning += perf_counter() - began
                self._deliver(run, step, seconds)
        if expected is not None and n_guesses <= MAX_GUESSES:
            budget = self._budget(len(runs))
            budget.learn(n_guesses, seconds)
            # Set the pass beside those that would make as many tokens with no drafter at all.
            plain = (budget.seconds(0) - drafting) * (1 + expected / len(runs))
            self._pace[len(runs)].learn(plain - budget.seconds(n_guesses) - learning)

    def _share_out_rows(self, runs: list[_Running]) -> float | None:
        """Give the rows that pay to the likeliest guesses, whichever reply they are for.

        A drafter with a size of its own keeps to that. If there is none such, and the others have
        drafted, this returns how many of their guesses are expected to be kept.
        """
        sized = {
            run: run.reply.drafter
            for run in runs
            if isinstance(run.reply.drafter, AutoDrafter) and run.reply.drafter.sizes_itself
        }
        if not sized or self._pace[len(runs)].sits_out():
            for drafter in sized.values():
                drafter.sit_out()
            return None

        def offers(run: _Running) -> Iterator[tuple[float, _Running]]:
            with self._failing_alone(run):
                yield from zip(sized[run].offer(run.reply.limits()), repeat(run))

        offered: list[tuple[float, _Running]] = []

        def best_first() -> Iterator[float]:
            for chance, run in merge(*map(offers, sized), key=lambda offer: -offer[0]):
                offered.append((chance, run))
                yield chance

        n_guesses = self._budget(len(runs)).choose(best_first(), replies=len(runs))
        granted = Counter(run for _, run in offered[:n_guesses])
        for run, drafter in sized.items():
            drafter.grant(granted[run])
        return sum(chance for chance, _ in offered[:n_guesses]) if len(sized) == len(runs) else None

    def _deliver(self, run: _Running, step: Step, waited: float | None = None) -> None:
        """The drafter was told its share of the pass's time, but the reader waited for all."""
        piece = run.text.add(step)
        run.job.send(replace(piece, step=step.timed(waited)) if waited else piece)
        if run.reply.finished and not piece.finish_reason:
            run.job.send(piece := run.text.finish())
        if piece.finish_reason:
            self._retire(run)

    def _retire(self, run: _Running) -> None:
        self._running.remove(run)
        if self._prompts:
            self._prompts.save(run.reply)
        drafter = run.reply.drafter
        if run.job.order.prediction:  # no later request may draw on it
            run.reply.drafter = Drafter()
        self._caches.put_back(run.reply, None if run.job.order.prediction else drafter)

    @contextmanager
    def _failing_alone(self, run: _Running) -> Iterator[None]:
        """An error ends this reply and no other. Its cache is not kept."""
        try:
            yield
        except Exception as error:
            if run in self._running:
                self._running.remove(run)
            run.job.send(error)
