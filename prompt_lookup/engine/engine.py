"""The engine: a queue of requests, and the replies that are running.

Each running reply has its own copy of decoder.py's loop, and the engine advances them in turn. Only
step 2, the model's pass, is shared by all of them; see shared_pass.py. Replies join and leave
between passes, and fail independently.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from threading import Condition
from time import perf_counter

from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.core.blame import is_readers_mistake
from prompt_lookup.core.caches import plan_checkpoints
from prompt_lookup.core.runner import Runner
from prompt_lookup.core.target import Target, checked_prompt
from prompt_lookup.decoder import Step
from prompt_lookup.drafters.auto import AutoDrafter
from prompt_lookup.drafters.factory import DrafterFactory
from prompt_lookup.engine import shared_pass
from prompt_lookup.engine.draft_sizes import DraftSizes
from prompt_lookup.engine.prefix_cache import PrefixCache, is_worth_a_copy
from prompt_lookup.engine.reply import Reply, Transcriber
from prompt_lookup.engine.request import Request
from prompt_lookup.engine.shared_pass import SharingGeneration
from prompt_lookup.engine.text import Piece

_SPARE_TOKENS = 256  # a cache makes room for this many tokens beyond its text
_SHORT_CHUNK = 128  # the size of a prefill chunk while other replies wait for their next pass
_log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Running:
    reply: Reply
    generation: SharingGeneration
    steps: Iterator[Step | None]  # from `generation.run()`
    transcriber: Transcriber
    prefill_seconds: float


@dataclass
class _PendingPass:
    """A pass that has been started, and whose logits have not been read yet."""

    runs: list[_Running]
    rows: DraftSizes | None  # set if several replies share the pass
    began: float
    drafting_seconds: float


class Engine:
    """Runs replies on one model. Any thread may `submit` and `cancel`, but only one may `step`."""

    def __init__(
        self,
        model: Target,
        tokenizer: Tokenizer,
        drafters: DrafterFactory,
        parallel: int,
        prefix_cache: PrefixCache,
        clock: Callable[[], float] = perf_counter,
    ) -> None:
        self.model = Runner.of(model)
        self.tokenizer = tokenizer
        self._drafters = drafters
        self._parallel = parallel
        self._prefix_cache = prefix_cache
        self._clock = clock
        self._draft_sizes = cache(lambda n: DraftSizes(n, drafters.budget(n)))
        self._changed = Condition()  # guards the queue
        self._queue: deque[Reply] = deque()
        self._admitted: list[Reply] = []  # these wait for another reply to prefill their prefix
        self._running: list[_Running] = []
        self._pending: _PendingPass | None = None
        self._oldest_goes_next = False
        self._sharing_has_failed = False

    def submit(
        self, request: Request, on_piece: Callable[[Piece | Exception], None] = lambda piece: None
    ) -> Reply:
        """Put a request at the back of the queue."""
        return self.enqueue(Reply(request, on_piece))

    def enqueue(self, reply: Reply) -> Reply:
        with self._changed:
            self._queue.append(reply)
            self._changed.notify()
        return reply

    def cancel(self, reply: Reply) -> None:
        with self._changed:
            reply.cancelled = True
            if reply.is_queued:
                reply.is_queued = False
                self._queue.remove(reply)

    @property
    def replies(self) -> list[Reply]:
        """All unfinished replies, oldest first."""
        with self._changed:
            return [run.reply for run in self._running] + self._admitted + list(self._queue)

    @property
    def n_queued(self) -> int:
        return len(self._queue)

    def wait_for_work(self, seconds: float) -> bool:
        with self._changed:
            return bool(self._changed.wait_for(lambda: self.replies, seconds))

    def step(self) -> None:
        """Prefill one chunk of one prompt, and run one pass for all the running replies.

        An asynchronous device is left running. The last pass's text is decoded, and the caller does
        its own work, while the device computes the next pass.
        """
        self._finish_pass()
        self._retire_cancelled()
        self.admit()
        self._admitted = [r for r in self._admitted if not (r.cancelled or self._begin(r))]
        # If the caches have outgrown their bound, the other replies pause until the oldest has
        # finished.
        sizes = (run.generation.cache.nbytes for run in self._running)
        is_full = len(self._running) > 1 and sum(sizes) > self._prefix_cache.limit
        active = self._running[:1] if is_full else list(self._running)
        decoding = [run for run in active if not run.generation.in_prefill]
        if prefilling := [run for run in active if run.generation.in_prefill]:
            self._send_all()
            self._prefill(prefilling, others_wait=bool(decoding))

        # So it needs its own passes.
        reads_states = any(run.generation.recorder for run in decoding)
        takes_turns = len(decoding) > 1 and (reads_states or not self.model.shares_passes)
        for group in [[run] for run in decoding] if takes_turns else [decoding]:
            self._start_pass(self._still_running(group))
            if takes_turns or not self.model.traits.is_async:
                self._finish_pass()
        self._send_all()

    # Admitting requests from the queue.

    def admit(self) -> None:
        """Take requests from the queue, in order, for as long as they fit."""
        with self._changed:
            while self._queue and self._has_room(self._queue[0].request):
                self._admitted.append(reply := self._queue.popleft())
                reply.is_queued = False

    def _has_room(self, request: Request) -> bool:
        """Return True if the request's cache would fit beside the others.

        A lone request always fits.
        """
        running = [run.generation for run in self._running]
        count = len(running) + len(self._admitted)
        if count == 0 or count >= self._parallel:
            return count == 0
        sizes = [(each.cache.nbytes, len(each.tokens) + _SPARE_TOKENS) for each in running]
        per_token = max((nbytes / length for nbytes, length in sizes), default=0)
        if not per_token and all(each.in_prefill for each in running):
            return False  # the memory per token is known only after the first chunk of a prompt
        newcomers = [request, *(reply.request for reply in self._admitted)]
        lengths = [len(other.prompt_ids) + _SPARE_TOKENS for other in newcomers]
        lengths += [length for _, length in sizes]
        return per_token * sum(lengths) <= self._prefix_cache.limit

    def _begin(self, reply: Reply) -> bool:
        """Start a reply.

        Return False if it should wait, because another reply is prefilling its prefix.
        """
        request = reply.request
        running = [run.generation for run in self._running]
        began = self._clock()
        try:
            prompt = checked_prompt(request.prompt_ids, self.model)
            for other in running:
                shared = min(self._prefix_cache.shared(other, prompt), other.prompt_length)
                if other.cache.offset < shared and is_worth_a_copy(shared, len(other.tokens)):
                    return False
            cache, drafter = self._prefix_cache.take(
                self.model, prompt, running, request.is_keystroke
            )
            plan_checkpoints(cache, request.checkpoints)
            restoring = self._clock() - began
            if drafter is None or request.prediction:
                drafter = self._drafters.new(request.prediction)
            choices = request.max_tokens, drafter, request.sampler, request.grammar
            generation = SharingGeneration(self.model, cache, prompt, *choices)
            generation.clock = self._clock
            reply.cached_tokens = generation.cached_tokens
            transcriber = Transcriber(reply, self.tokenizer, self.model.eos_ids)
            self._running.append(
                _Running(reply, generation, generation.run(), transcriber, restoring)
            )
        except Exception as error:
            reply.fail(error)
        return True

    def _prefill(self, prefilling: list[_Running], others_wait: bool) -> None:
        """Prefill one chunk.

        The shortest and the oldest prompt alternate, for low latency without starvation.
        """
        self._oldest_goes_next = not self._oldest_goes_next
        run = min(prefilling, key=lambda x: x.generation.prompt_length - x.generation.cache.offset)
        run = prefilling[0] if self._oldest_goes_next else run
        most = self.model.prefill_step
        generation = run.generation
        generation.prefill_step = min(max(most // 4, 1), _SHORT_CHUNK) if others_wait else most
        with self._failing_alone(run):
            began = self._clock()
            next(run.steps)
            is_read = generation.cache.offset == generation.prompt_length
            first_step = next(run.steps) if is_read else None
            run.prefill_seconds += self._clock() - began
            if first_step:
                first_step.seconds = run.prefill_seconds
                run.transcriber.add(first_step, generation.finished)
        self._send_all()

    # One pass.

    def _start_pass(self, runs: list[_Running]) -> None:
        """Steps 1 and 2: draft, within one budget for the whole pass, and start to verify."""
        began = self._clock()
        rows = self._draft_sizes(len(runs)) if len(runs) > 1 else None
        if rows:
            self._size_drafts(runs, rows)
        for run in self._still_running(runs):
            run.generation.shares_next_pass = rows is not None
            with self._failing_alone(run):
                next(run.steps)
        drafting_seconds = self._clock() - began

        if runs := self._still_running(runs):
            self._pending = _PendingPass(runs, rows, began, drafting_seconds)
            if rows:
                with self._failing_together(self._pending):
                    shared_pass.start_together(self.model, [run.generation for run in runs])

    def _size_drafts(self, runs: list[_Running], rows: DraftSizes) -> None:
        drafters = []
        candidates = []
        for run in runs:
            drafter = run.generation.drafter
            if isinstance(drafter, AutoDrafter) and drafter.n_draft is None:
                drafters.append(drafter)
                candidates.append(self._candidates(run, drafter))
        rows.divide(drafters, candidates)

    def _candidates(self, run: _Running, drafter: AutoDrafter) -> Iterator[float]:
        with self._failing_alone(run):
            yield from drafter.candidates(run.generation.limits())

    def _finish_pass(self) -> None:
        """Steps 3 and 4: wait for the pass, and let each reply accept and rewind."""
        pending = self._pending
        self._pending = None
        if not pending:
            return
        generations = [run.generation for run in pending.runs]
        n_rows = sum(len(each.rows.tokens) for each in generations)
        if pending.rows:
            with self._failing_together(pending):
                for each in generations:
                    each.promised.wait()
            seconds_per_row = (self._clock() - pending.began) / n_rows
            for each in generations:
                each.share_of_seconds = seconds_per_row * len(each.rows.tokens)

        for run in pending.runs:
            with self._failing_alone(run):
                step = next(run.steps)
                assert step
                run.transcriber.add(step, run.generation.finished)

        if pending.rows:
            learning = sum(each.learning_seconds for each in generations)
            seconds = self._clock() - pending.began - learning
            n_guesses = n_rows - len(generations)
            pending.rows.learn(n_guesses, seconds, pending.drafting_seconds, learning)
        for run in self._still_running(pending.runs):
            if run.reply.cancelled or not run.transcriber.can_wait:
                self._send(run)

    def _still_running(self, runs: list[_Running]) -> list[_Running]:
        return [run for run in runs if run in self._running]

    # Sending text, and retiring replies.

    def _send_all(self) -> None:
        for run in list(self._running):
            self._send(run)

    def _send(self, run: _Running) -> None:
        with self._failing_alone(run):
            run.transcriber.flush()
            if run.reply.is_over:
                self._retire(run)

    def _retire_cancelled(self) -> None:
        for run in [run for run in self._running if run.reply.cancelled]:
            self._retire(run)

    def _retire(self, run: _Running) -> None:
        self._running.remove(run)
        is_private = bool(run.reply.request.prediction)  # no later request may see the prediction
        drafter = None if is_private else run.generation.drafter
        self._prefix_cache.put_back(run.generation, drafter, run.reply.request.is_keystroke)

    @contextmanager
    def _failing_alone(self, run: _Running) -> Iterator[None]:
        """Let an error end only this reply, and discard its cache."""
        try:
            yield
        except Exception as error:
            if run in self._running:
                self._running.remove(run)
            if is_readers_mistake(error):
                _log.error("A reply failed in your code:", exc_info=error)
            run.reply.fail(error)

    @contextmanager
    def _failing_together(self, pending: _PendingPass) -> Iterator[None]:
        """After an error in a shared pass, run each reply alone to find the one that caused it."""
        try:
            yield
        except Exception as error:
            shared_pass.give_up_sharing([run.generation for run in pending.runs])
            pending.rows = None
            if not self._sharing_has_failed:
                cause = f"{type(error).__name__}: {error}"
                _log.warning(f"A shared pass failed ({cause}), so its replies ran one by one.")
            self._sharing_has_failed = True
