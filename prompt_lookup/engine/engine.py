"""The engine: a queue of requests, and the replies that are running.

Each running reply is a `Generation`, and takes the four steps of decoder.py by the same methods
as `decode` calls. Only step 2, the model's pass, is taken by all of them together. They join and
leave between passes, and fail one by one.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from threading import Condition
from time import perf_counter
from typing import Any

from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.decoder import Generation, Pass, Step
from prompt_lookup.engine.drafting import Drafting
from prompt_lookup.engine.logprobs import score
from prompt_lookup.engine.prefixes import Prefixes, is_worth_a_copy
from prompt_lookup.engine.reply import Reply
from prompt_lookup.engine.request import Request
from prompt_lookup.engine.sharing import SharedRows
from prompt_lookup.engine.text import Piece, TextOfReply
from prompt_lookup.logits import Logits, changed
from prompt_lookup.runners.caches import plan_checkpoints
from prompt_lookup.runners.runner import Runner
from prompt_lookup.target import Target, checked_prompt, common_prefix

_SPARE_TOKENS = 256  # a cache makes room for this many tokens beyond its text
_SHORT_CHUNK = 128  # while other replies wait for their next pass, prefill takes this many tokens
_log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Running:
    reply: Reply
    generation: Generation
    text: TextOfReply
    prefill_seconds: float
    unsent: list[Step] = field(default_factory=list)  # committed, and not yet turned into text


@dataclass
class _Flight:
    """A pass that has been started, and whose logits nobody has waited for yet."""

    passes: dict[_Running, Pass]
    logits: list[Logits] | None  # None if they failed together, so each must run alone
    rows: SharedRows | None  # if several replies share it
    began: float
    drafting_seconds: float


class Engine:
    """One for each model. Any thread may `submit` and `cancel`, but only one may `step`."""

    def __init__(
        self,
        model: Target,
        tokenizer: Tokenizer,
        drafting: Drafting,
        parallel: int = 1,
        prefixes: Prefixes | None = None,
        clock: Callable[[], float] = perf_counter,
    ) -> None:
        self.model = Runner.of(model)
        self.tokenizer = tokenizer
        self._drafting = drafting
        self._parallel = parallel
        self._prefixes = prefixes or Prefixes()
        self._clock = clock
        self._shared_rows = cache(lambda n: SharedRows(n, drafting.budget(n)))
        self._changed = Condition()  # it guards the queue
        self._queue: deque[Reply] = deque()
        self._admitted: list[Reply] = []  # these wait for another reply to prefill their prefix
        self._running: list[_Running] = []
        self._flight: _Flight | None = None
        self._is_oldest_s_turn = False
        self._sharing_has_failed = False

    def submit(self, request: Request, **callbacks: Any) -> Reply:
        """Put a request at the back of the queue. `callbacks` are those of `Reply`."""
        return self.enqueue(Reply(request, **callbacks))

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

    def stream(self, reply: Reply) -> Iterator[Piece]:
        """Run a reply, and yield its pieces. If the caller stops early, its cache is kept."""
        pieces: deque[Piece | Exception] = deque()
        reply.on_piece = pieces.append
        self.enqueue(reply)
        try:
            while not reply.is_over:
                self.step()
                while pieces:
                    if isinstance(piece := pieces.popleft(), Exception):
                        raise piece
                    yield piece
        finally:
            self.cancel(reply)
            self._land()
            self._retire_cancelled()

    @property
    def replies(self) -> list[Reply]:
        """All that are not over, the oldest first."""
        with self._changed:
            return [run.reply for run in self._running] + self._admitted + list(self._queue)

    @property
    def n_queued(self) -> int:
        return len(self._queue)

    def wait_for_work(self, seconds: float) -> bool:
        with self._changed:
            return bool(self._changed.wait_for(lambda: self.replies, seconds))

    def step(self) -> None:
        """Prefill one chunk of one prompt, and run one pass for all the replies under way.

        A device that works ahead is left running. So the text of the last pass is made, and the
        caller does its own work, while the device is busy with the next.
        """
        self._land()
        self._retire_cancelled()
        self.admit()
        self._admitted = [r for r in self._admitted if not (r.cancelled or self._begin(r))]
        # If the caches have outgrown their bound, the others rest until the oldest has finished.
        sizes = (run.generation.cache.nbytes for run in self._running)
        is_full = len(self._running) > 1 and sum(sizes) > (self._prefixes.limit or 0)
        active = self._running[:1] if is_full else list(self._running)
        decoding = [run for run in active if not run.generation.in_prefill]
        if prefilling := [run for run in active if run.generation.in_prefill]:
            self._send_all()
            self._prefill(prefilling, others_wait=bool(decoding))

        takes_turns = len(decoding) > 1 and not self.model.shares_passes
        for group in [[run] for run in decoding] if takes_turns else [decoding]:
            self._take_off([run for run in group if run in self._running])
            if takes_turns or not self.model.traits.works_ahead:
                self._land()
        self._send_all()

    # From the queue to a running reply.

    def admit(self) -> None:
        """Take requests from the queue, in order, for as long as they fit."""
        with self._changed:
            while self._queue and self._has_room(self._queue[0].request):
                self._admitted.append(reply := self._queue.popleft())
                reply.is_queued = False

    def _has_room(self, request: Request) -> bool:
        """Whether its cache would fit beside the others. One request always has room."""
        running = [run.generation for run in self._running]
        count = len(running) + len(self._admitted)
        if count == 0 or count >= self._parallel:
            return count == 0
        sizes = [(each.cache.nbytes, len(each.tokens) + _SPARE_TOKENS) for each in running]
        per_token = max((nbytes / length for nbytes, length in sizes), default=0)
        if not per_token and all(each.in_prefill for each in running):
            return False  # the first chunk of a prompt will show what a token takes
        newcomers = [request, *(reply.request for reply in self._admitted)]
        lengths = [len(other.prompt_ids) + _SPARE_TOKENS for other in newcomers]
        lengths += [length for _, length in sizes]
        return per_token * sum(lengths) <= (self._prefixes.limit or 0)

    def _begin(self, reply: Reply) -> bool:
        """Returns False if the reply should wait, because another is prefilling its prefix."""
        request = reply.request
        running = [run.generation for run in self._running]
        began = self._clock()
        try:
            prompt = checked_prompt(request.prompt_ids, self.model)
            for other in running:
                shared = common_prefix(other.tokens[: other.prompt_length], prompt)
                if other.cache.offset < shared and is_worth_a_copy(shared, len(other.tokens)):
                    return False
            cache, drafter = self._prefixes.take(self.model, prompt, running, request.is_keystroke)
            plan_checkpoints(cache, request.checkpoints)
            reply.cached_tokens = cache.offset
            restoring = self._clock() - began
            if drafter is None or request.prediction:
                drafter = self._drafting.new(request.prediction)
            choices = request.max_tokens, drafter, request.sampler, request.grammar
            generation = Generation(self.model, cache, prompt, *choices)
            text = TextOfReply(
                self.tokenizer, self.model.eos_ids, request.stop, request.continues, request.grammar
            )
            self._running.append(_Running(reply, generation, text, restoring))
        except Exception as error:
            reply.fail(error)
        return True

    def _prefill(self, prefilling: list[_Running], others_wait: bool) -> None:
        """The shortest prompt and the oldest take turns: one answers soon, and none starves."""
        self._is_oldest_s_turn = not self._is_oldest_s_turn
        run = min(prefilling, key=lambda run: len(run.generation.tokens) - _offset(run))
        run = prefilling[0] if self._is_oldest_s_turn else run
        most = self.model.prefill_step
        most = min(max(most // 4, 1), _SHORT_CHUNK) if others_wait else most
        with self._failing_alone(run):
            began = self._clock()
            fed = run.generation.next_pass(most)
            (logits,) = self.model.start([fed])
            run.generation.meanwhile(fed, logits)
            step = run.generation.finish_pass(fed, logits)
            run.prefill_seconds += self._clock() - began
            if step:
                self._commit(run, changed(step, seconds=run.prefill_seconds))
            reused = run.reply.cached_tokens
            run.reply.on_prefill(_offset(run) - reused, run.generation.prompt_length - reused)
        self._send_all()

    # One pass.

    def _take_off(self, runs: list[_Running]) -> None:
        """Steps 1 and 2: draft, within one budget for the whole pass, and start to verify."""
        began = self._clock()
        rows = self._shared_rows(len(runs)) if len(runs) > 1 else None
        if rows:
            sized = [run for run in runs if getattr(run.generation.drafter, "sizes_itself", False)]
            bidders: list[Any] = [run.generation.drafter for run in sized]
            rows.divide(bidders, [*map(self._offer, sized, bidders)])
        passes: dict[_Running, Pass] = {}
        for run in filter(self._running.__contains__, runs):
            with self._failing_alone(run):
                passes[run] = fed = run.generation.next_pass(self.model.prefill_step)
                fed.reads_rows |= run.reply.request.logprobs is not None
        drafting = self._clock() - began

        logits = None
        if len(passes) == 1:
            with self._failing_alone(*passes):
                logits = self.model.start([*passes.values()])
        elif passes:
            with self._failing_together():
                logits = self.model.start([*passes.values()])
        for (run, fed), own in zip(passes.items(), logits or (), strict=False):
            with self._failing_alone(run):
                run.generation.meanwhile(fed, own)
        if passes := {run: fed for run, fed in passes.items() if run in self._running}:
            self._flight = _Flight(passes, logits, rows, began, drafting)

    def _offer(self, run: _Running, drafter: Any) -> Iterator[float]:
        with self._failing_alone(run):
            yield from drafter.offer(run.generation.limits())

    def _land(self) -> None:
        """Steps 3 and 4: wait for the pass, and have each reply accept and rewind for itself."""
        flight, self._flight = self._flight, None
        if not flight:
            return
        results = dict(zip(flight.passes, flight.logits or (), strict=False))
        if len(results) > 1:
            with self._failing_together(results.clear):
                for logits in results.values():
                    logits.wait()
        steps: dict[_Running, Step] = {}
        for run, fed in flight.passes.items():
            with self._failing_alone(run):
                if step := run.generation.finish_pass(fed, results.get(run) or fed.run(self.model)):
                    steps[run] = step

        landed = self._clock()
        seconds = landed - flight.began
        n_rows = sum(len(fed.tokens) for fed in flight.passes.values())
        for run, step in steps.items():
            with self._failing_alone(run):
                # The drafter is told its share of the time, but the reader has waited for all.
                share = (1 + len(step.draft.tokens)) / n_rows
                step = changed(step, seconds=seconds * share, shared=len(results) > 1)
                self._commit(run, step, seconds)
        if flight.rows and results:
            n_guesses = n_rows - len(flight.passes)
            flight.rows.learn(n_guesses, seconds, flight.drafting_seconds, self._clock() - landed)
        for run in steps:  # only its text shows whether a reply has reached a stop string
            if run.generation.finished or run.reply.request.stop or run.reply.cancelled:
                self._send(run)

    def _commit(self, run: _Running, step: Step, waited: float | None = None) -> None:
        run.generation.commit(step)
        run.unsent.append(changed(step, seconds=waited) if waited else step)

    # From tokens to text, and the end of a reply.

    def _send_all(self) -> None:
        for run in [run for run in self._running if run.unsent]:
            self._send(run)

    def _send(self, run: _Running) -> None:
        with self._failing_alone(run):
            while run.unsent and not run.reply.is_over:
                piece = run.text.add(step := run.unsent.pop(0))
                if (n := run.reply.request.logprobs) is not None:
                    piece = replace(piece, logprobs=score(step, piece.tokens, n, self.tokenizer))
                run.reply.add(piece)
            if run.generation.finished and not run.reply.is_over:
                run.reply.add(run.text.finish())
            if run.reply.is_over and run in self._running:
                self._retire(run)

    def _retire_cancelled(self) -> None:
        for run in [run for run in self._running if run.reply.cancelled]:
            self._retire(run)

    def _retire(self, run: _Running) -> None:
        self._running.remove(run)
        is_private = bool(run.reply.request.prediction)  # no later request may draw on that
        drafter = None if is_private else run.generation.drafter
        self._prefixes.put_back(run.generation, drafter, run.reply.request.is_keystroke)

    @contextmanager
    def _failing_alone(self, run: _Running) -> Iterator[None]:
        """An error ends this reply and no other. Its cache is not kept."""
        try:
            yield
        except Exception as error:
            if run in self._running:
                self._running.remove(run)
            run.reply.fail(error)

    @contextmanager
    def _failing_together(self, undo: Callable[[], None] = lambda: None) -> Iterator[None]:
        """After an error in a shared pass, each reply runs alone, which shows whose it was."""
        try:
            yield
        except Exception as error:
            undo()
            if not self._sharing_has_failed:
                cause = f"{type(error).__name__}: {error}"
                _log.warning(f"A shared pass failed ({cause}), so its replies ran one by one.")
            self._sharing_has_failed = True


def _offset(run: _Running) -> int:
    return run.generation.cache.offset
