"""A pass with no guesses is queued before the last one has ended, and that changes no reply."""

import random

import mlx.core as mx
import pytest

from fakes import Guessing, generate, tiny
from families import KINDS, runner
from prompt_lookup import AutoDrafter, Budget, Drafter, PromptLookupDecoder, Sampler
from prompt_lookup.core.runner import Runner, Traits
from prompt_lookup.decoder import Generation

PROMPT = [5, 9, 2, 7, 7, 1, 20, 4, 11, 8, 3]


class Noting(Runner):
    """Notes, for each pass, whether it was fed a token that was still on the device."""

    def __init__(self, target, accepts_lazy_tokens=True):
        super().__init__(target, Traits(accepts_lazy_tokens=accepts_lazy_tokens))
        self.early = []

    def __call__(self, tokens, *rest, **named):
        self.early.append(isinstance(tokens[0], mx.array))
        return super().__call__(tokens, *rest, **named)


def test_plain_greedy_passes_are_queued_and_none_past_the_limit():
    model = Noting(tiny())
    assert generate(model, PROMPT, 9, Drafter()) == generate(tiny(), PROMPT, 9)
    assert model.early == [False] * 2 + [True] * 7


@pytest.mark.parametrize(
    "accepts_lazy_tokens, sampler", [(False, Sampler()), (True, Sampler(temp=1.0))]
)
def test_nothing_is_queued_for_another_kind_of_model_or_a_pick_on_the_host(
    accepts_lazy_tokens, sampler
):
    generate(model := Noting(tiny(), accepts_lazy_tokens), PROMPT, 9, Drafter(), sampler=sampler)
    assert not any(model.early)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ours", *KINDS.values()])
def test_any_rests_ends_and_breaks_leave_the_replies_and_the_cache_right(kind):
    """Explore a chat in which the drafter pauses, EOS arrives or the caller stops at random.

    Each of these can happen while a pass is queued ahead, and the next turn reuses the cache.
    """
    target, rng = tiny() if kind == "ours" else runner(kind).target, random.Random(0)
    model, plain, prompt = Noting(target), Runner(target), PROMPT

    def guess(seen):
        drafter.is_resting = rng.random() < 0.7
        return [] if drafter.is_resting else text[len(seen) :][:2]

    decoder = PromptLookupDecoder(model, drafter := Guessing(guess))
    for _ in range(5):
        text = prompt + generate(plain, prompt, 12)
        model.eos_ids = frozenset(rng.sample(text[len(prompt) + 3 :], rng.randrange(2)))
        reply = []
        for step in decoder.steps(prompt, 12):
            reply += step.tokens
            if rng.random() < 0.1:
                break
        assert prompt + reply == text[: len(prompt) + len(reply)]
        prompt = prompt + reply + [3]
    assert sum(model.early) >= 5


def test_a_reader_s_own_pick_is_obeyed(monkeypatch):
    monkeypatch.setattr(Generation, "pick", lambda _, logits, row, kept: logits.best[row] // 2)
    assert generate(Noting(tiny()), PROMPT, 12, Drafter()) == generate(
        tiny(), PROMPT, 12, Drafter()
    )


def test_auto_rests_while_guesses_do_not_pay_and_wakes_when_they_do():
    class Told(Budget):
        def choose(self, probabilities, replies=1):
            return int(next(iter(probabilities), None) is not None and len(drafter.tokens) > 20)

    model, drafter = Noting(tiny()), AutoDrafter(budget=Told())
    steps = list(PromptLookupDecoder(model, drafter).steps(PROMPT, 20))
    assert [token for step in steps for token in step.tokens] == generate(tiny(), PROMPT, 20)
    assert model.early[:12] == [False] * 3 + [True] * 8 + [False]
    assert "queued" in steps[10].draft.reason and steps[11].draft.tokens


def test_the_first_and_last_pass_of_a_queued_run_are_not_learnt_from():
    class Scheduled(Budget):
        n_choices = 0

        def choose(self, probabilities, replies=1):
            self.n_choices += 1
            return int(self.n_choices >= 6 and next(iter(probabilities), None) is not None)

        def learn(self, n, seconds):
            learned.append(self.n_choices)

    learned = []
    generate(Noting(tiny()), PROMPT, 12, AutoDrafter(budget=Scheduled()))
    assert learned[:5] == [1, 3, 4, 5, 7]  # pass 2 queues the first, and pass 6 is the last queued


def test_a_long_rest_stops_the_search_for_the_likeliest_tokens():
    class Declining(Budget):
        def choose(self, probabilities, replies=1):
            return 0

    steps = list(PromptLookupDecoder(tiny(), AutoDrafter(budget=Declining())).steps(PROMPT, 20))
    assert steps[1].output.likeliest and not any(step.output.likeliest for step in steps[10:])
