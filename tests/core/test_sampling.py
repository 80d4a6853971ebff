"""One row of logits to one token, whatever was drafted."""

from collections import Counter

import mlx.core as mx
import numpy as np
import pytest

from fakes import Guessing, Scripted, counting, generate, oracle
from prompt_lookup import Drafter, ModelDrafter, PromptLookupDecoder, Sampler
from prompt_lookup.core.logits import Logits, to_numpy


@pytest.mark.slow
def test_sampling_keeps_the_model_s_probabilities_whatever_is_drafted():
    model = Scripted(lambda seen: np.log([0.5, 0.3, 0.2]), vocab=3)
    n = 8000
    counts = Counter(generate(model, [0], n, Guessing(lambda _: [1]), Sampler(temp=1.0)))
    assert [counts[t] / n for t in range(3)] == pytest.approx([0.5, 0.3, 0.2], abs=1.7 / n**0.5)


def test_a_penalty_sees_the_kept_tokens_and_not_the_rejected_ones():
    model = Scripted(lambda seen: [1.0, 9.0, 8.0, 7.0, 6.0], vocab=5)
    sampler, drafter = Sampler(repetition_penalty=2.0), Guessing(lambda _: [2, 2, 4])
    assert generate(model, [0], 5, drafter, sampler) == [1, 2, 3, 4, 1]
    assert generate(model, [0], 5, drafter) == [1] * 5


def test_a_grammar_bounds_every_pick_and_follows_the_reply():
    class Spelling:
        """A grammar that allows only the reply 7, 5, 3, 9."""

        def start(self, model):
            self.rest = [7, 5, 3, 9]
            return self

        def masked(self, logits, path):
            return np.where(np.arange(len(logits)) == self.rest[len(path)], logits, -np.inf)

        def advance(self, tokens):
            del self.rest[: len(tokens)]

        def allows(self, path):
            return list(path) == self.rest[: len(path)]

        def forced(self, path):
            return []

    for drafter in (Drafter(), Guessing(lambda _: [5, 6])):
        decoder = PromptLookupDecoder(counting(), drafter, grammar=Spelling())
        assert list(decoder.generate([0], 4)) == [7, 5, 3, 9]


def test_the_penalty_lowers_a_seen_token_s_logit_whatever_its_sign():
    penalised = Sampler(repetition_penalty=2.0)
    for seen, rival, pick in [
        (3, 1.6, 1),
        (3, 1.4, 0),
        (-1, -1.9, 1),
        (-1, -2.1, 0),
        (0.8, 0.5, 1),
        (-0.5, -0.8, 1),
    ]:
        assert penalised(np.array([seen, rival], float), [0]) == pick


@pytest.mark.parametrize(
    "setting, expected",
    [
        ({"top_k": 1}, [1, 0, 0, 0]),
        ({"top_k": 2}, [4, 3, 0, 0]),
        ({"top_p": 0.65}, [4, 3, 0, 0]),
        ({"top_p": 0.75}, [4, 3, 2, 0]),
        ({"top_k": 2, "top_p": 0.55}, [1, 0, 0, 0]),
        ({"min_p": 1.0}, [1, 0, 0, 0]),
        ({"min_p": 0.4}, [4, 3, 2, 0]),
        ({"temp": 0.5}, [16, 9, 4, 1]),
    ],
)
def test_each_sampling_setting_leaves_the_right_tokens_in_the_right_shares(setting, expected):
    sampler, logits = Sampler(**{"temp": 1.0} | setting), np.log([4, 3, 2, 1]) + 5
    counts = np.bincount([sampler(logits, [0] * n) for n in range(1000)], minlength=4)
    assert list(counts > 0) == [share > 0 for share in expected]
    assert counts / 1000 == pytest.approx(np.divide(expected, sum(expected)), abs=0.05)


def test_a_sampler_of_one_s_own_is_asked_once_for_each_token_with_the_text_before_it():
    class Noting(Sampler):
        def __call__(self, logits, history):
            seen.append(list(history))
            return super().__call__(logits, history)

    seen, text = [], list(range(6))
    assert generate(counting(), [0], 5, oracle(text, 2), Noting()) == text[1:]
    assert seen == [text[:n] for n in range(1, 6)]


def test_a_draft_model_samples_as_each_reply_does():
    model = Scripted(lambda seen: [0.0] * 100)
    decoder = PromptLookupDecoder(model, ModelDrafter(model))
    for seed in (1, 2):
        decoder.sampler = Sampler(temp=1.0, seed=seed)
        assert [len(step.tokens) for step in decoder.steps([0], 9)] == [1, 4, 4]


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16])
def test_the_host_reads_the_very_numbers_that_the_device_has(dtype):
    values = mx.array([[0, 0, 0, 0], [1.5, -2.25, -np.inf, 1e-3], [3, 4e4, -0.0, 7]]).astype(dtype)
    logits = Logits(values[1:])
    assert np.asarray(logits).dtype == logits.row(1).dtype == np.float32
    assert np.array_equal(logits, to_numpy(values[1:]))
    assert np.array_equal(logits.row(1), to_numpy(values[2]))


@pytest.mark.parametrize(
    "penalties, pick",
    [
        ({}, 0),
        ({"presence_penalty": 1.5}, 2),
        ({"presence_penalty": 0.4}, 0),
        ({"frequency_penalty": 0.4}, 1),
    ],
)
def test_openai_s_penalties_count_the_reply_s_tokens_and_not_the_prompt_s(penalties, pick):
    logits, prompt, reply = np.array([3.0, 2.9, 2.0]), [2, 2], [0, 0, 1]
    assert Sampler(prompt_length=2, **penalties)(logits, prompt + reply) == pick
