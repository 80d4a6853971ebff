"""Score a drafter on recorded replies, with no model.

A greedy reply is the same whatever is drafted, so the recording can stand in for the model. The
first token comes from the prompt's pass and is not counted.
"""

import json
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from math import inf
from operator import index
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import numpy as np

from benchmarks.records import Depths, read_records
from prompt_lookup import Draft, Drafter, InputError, Sampler, Step
from prompt_lookup.core.errors import reading
from prompt_lookup.core.logits import Logits
from prompt_lookup.core.runner import Runner, Traits
from prompt_lookup.drafters.factory import DrafterFactory
from prompt_lookup.extensions.ahead import AheadGeneration

Curve = Callable[[int], float]  # rows -> the cost of a pass, where one row costs 1
CURVES = Path(__file__).with_name("cost_curves.json")
_SOME_EOS = 2**31  # stands for an EOS that the recording left out


@dataclass(frozen=True)
class Recording:
    prompt_ids: list[int]
    tokens: list[int]
    category: str = ""
    ran_out: bool = False  # the reply reached its token limit, which shortened its last drafts
    conversation: str | None = None  # replies that share one are its turns
    model: str | None = None  # the model that wrote it


@dataclass(frozen=True)
class Host:
    """The assumed costs of the host. The drafter's measured time is added to them."""

    pass_ms: float = inf  # the time of a plain pass on the device
    idle_ms: float = 0.0  # for each pass
    sampling_ms: float = 0.0  # for each token

    @property
    def runs_ahead(self) -> bool:
        return self.pass_ms < inf and not self.sampling_ms


FREE = Host()


@dataclass
class Score:
    tokens: int = 0
    passes: int = 0
    drafted: int = 0
    cost: float = 0.0
    seconds: float = 0.0  # real time spent in the drafter
    depths: Depths = field(default_factory=Depths)

    def __add__(self, other: "Score") -> "Score":
        return Score(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))

    def figures(self) -> dict[str, Any]:
        passes = self.passes or 1
        return {
            "tokens": self.tokens,
            "passes": self.passes,
            "tokens_per_pass": self.tokens / passes,
            "modelled_speedup": self.tokens / (self.cost or 1),
            "guesses_per_pass": self.drafted / passes,
            "draft_ms_per_pass": 1000 * self.seconds / passes,
        }


def read_replies(path: Path) -> list[Recording]:
    def parse(record: Any) -> Recording:
        prompt = [*map(index, record["prompt_ids"])]
        tokens = [*map(index, record["tokens"])]
        if not all(0 <= token < _SOME_EOS for token in prompt + tokens):
            raise ValueError("an id is out of range")
        if 1 + record.get("passes", -1) + record.get("accepted", 0) > len(tokens):
            tokens.append(_SOME_EOS)  # main.py counts the pass that yields it, but omits the token
        ran_out = record.get("finish_reason") == "length"
        name = None if record.get("conversation") is None else json.dumps(record["conversation"])
        category = str(record.get("category", ""))
        model = record.get("model") and str(record["model"])
        return Recording(prompt, tokens, category, ran_out, name, model)

    remedy = "give lines of JSON with prompt_ids and tokens, as main.py --json prints"
    replies = read_records(path, parse, remedy)
    if not any(len(reply.tokens) > 1 for reply in replies):
        raise InputError(f"{path} has no reply of two tokens or more; record a longer one")
    return replies


def read_curves(path: Path = CURVES) -> dict[str, Curve]:
    """Read cost curves, interpolated linearly. Past the last point, each row costs the average."""

    def curve(points: dict[str, float]) -> Curve:
        xs, ys = zip(*sorted((int(x), float(y)) for x, y in points.items()), strict=True)
        if not all(0 < number < float("inf") for number in xs + ys):
            raise ValueError("a row count or a cost is not above 0")
        return lambda rows: float(np.interp(rows, xs, ys)) * max(1, rows / xs[-1])

    with reading(path, 'give JSON like {"name": {"1": 1.0, "32": 4.5}}'):
        curves = {name: curve(points) for name, points in json.loads(path.read_bytes()).items()}
        if not curves:
            raise ValueError("it has no curve")
        return curves


class _NoModel:
    """Stands in for a model and its cache, and only counts tokens."""

    args = SimpleNamespace(vocab_size=sys.maxsize, max_position_embeddings=sys.maxsize)
    eos_ids = frozenset({_SOME_EOS})
    prefill_step = sys.maxsize
    takes_drafts = takes_trees = True
    offset = nbytes = 0

    def make_cache(self) -> "_NoModel":
        return self

    def __call__(self, tokens: Sequence[int], *_: Any, **__: Any) -> np.ndarray:
        return np.zeros((1, 1))

    def reserve(self, length: int) -> None:
        """Do nothing, since no keys or values are stored."""

    def keep(self, rows: Sequence[int]) -> None:
        self.offset += len(rows)

    def truncate(self, length: int) -> None:
        self.offset = length


class _Replayed(AheadGeneration):
    """A reply whose picks come from a recording, and whose passes take the time of a curve."""

    def __init__(self, reply: Recording, drafter: Drafter, curve: Curve, host: Host) -> None:
        prompt = reply.prompt_ids or [_SOME_EOS]
        limit = len(reply.tokens) if reply.ran_out else sys.maxsize
        model = Runner(_NoModel(), Traits(accepts_lazy_tokens=host.runs_ahead))
        super().__init__(model, model.make_cache(), prompt, limit, drafter, Sampler())
        self.recording = prompt + reply.tokens
        self.curve = curve
        self.score = Score()
        self._host = host
        self._was_queued = False
        self._drafting_began = time.perf_counter()

    @property
    def finished(self) -> bool:
        return len(self.tokens) >= len(self.recording)

    def pick(self, logits: Logits, row: int, kept: list[int]) -> int:
        place = len(self.tokens) + len(kept)
        return self.recording[place] if place < len(self.recording) else _SOME_EOS

    def lazy_pick(self, logits: Logits) -> mx.array:
        return mx.array(self.pick(logits, 0, []), mx.uint32)

    def draft(self) -> Draft:
        self._drafting_began = time.perf_counter()
        self._was_queued = self.queued is not None
        return super().draft()

    def report(self, step: Step, seconds: float) -> None:
        if len(self.tokens) > len(self.recording):  # a pick past the recording is dropped
            step = Step(step.draft, step.rows[:-1], step.tokens[:-1])
        step.output = None
        # The reported cost includes the drafter's own time, so that it sizes its drafts as it would
        # live.
        super().report(step, self._cost(step, seconds))
        spent = time.perf_counter() - self._drafting_began
        cost = self._cost(step, spent)
        self.score += Score(len(step.tokens), 1, len(step.draft.tokens), cost, spent)
        self.score.depths.count(step)

    def _cost(self, step: Step, seconds: float) -> float:
        """Return the cost of a pass, in plain passes, if drafting took this many seconds."""
        host = self._host
        on_device = self.curve(1 + len(step.draft.tokens))
        on_host = (
            1000 * seconds + host.idle_ms + len(step.tokens) * host.sampling_ms
        ) / host.pass_ms
        return max(on_device, on_host) if self._was_queued else on_device + on_host


def replay_one(reply: Recording, drafter: Drafter, curve: Curve, host: Host = FREE) -> Score:
    """Run the decoder's own loop, with the recording for its picks and the curve for its clock."""
    if len(reply.tokens) < 2:
        return Score()
    replayed = _Replayed(reply, drafter, curve, host)
    for _ in replayed.run():
        pass
    return replayed.score


def replay(
    replies: Sequence[Recording],
    kind: Callable[..., Drafter],
    curve: Curve,
    sources: Sequence[Sequence[int]] = (),
    host: Host = FREE,
    **options: Any,
) -> list[Score]:
    """Replay the replies, with a new drafter for each conversation. `auto` keeps its cost curve.

    Conversations are replayed whole, in the order in which they begin.
    """
    drafters = DrafterFactory(kind, options, sources=sources)
    conversations: dict[object, list[int]] = {}
    for i, reply in enumerate(replies):
        conversations.setdefault(
            i if reply.conversation is None else reply.conversation, []
        ).append(i)
    scores = [Score() for _ in replies]
    for turns in conversations.values():
        drafter = drafters.new()
        for i in turns:
            scores[i] = replay_one(replies[i], drafter, curve, host)
    return scores
