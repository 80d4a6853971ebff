"""What auto learns from the logits of every row, and what that may cost."""

import random
import sys
from itertools import count

import mlx.core as mx
import numpy as np
import pytest

from fakes import BACKENDS, Scripted, generate, reciting, tiny
from prompt_lookup import AutoDrafter, Drafter, PromptLookupDecoder, Sampler, load, load_prior
from prompt_lookup.core import logits as logits_module
from prompt_lookup.core.logits import Logits
from prompt_lookup.drafters import feedback, followers


@pytest.mark.parametrize("array", [np.array, mx.array, lambda x: mx.array(x).astype(mx.bfloat16)])
@pytest.mark.parametrize("vocab", [1, 5, 1000, 32_003, 131_072])
def test_the_likeliest_tokens_of_each_row_come_best_first_with_their_probabilities(array, vocab):
    rng = np.random.default_rng(vocab)
    logits = rng.normal(size=(3, vocab)).astype(np.float32)
    peaks = [rng.permutation(min(vocab, 500))[:4] for _ in logits]
    for row, tokens in zip(logits, peaks, strict=True):
        row[tokens] = [20, 19, 18, 17][: len(tokens)]
    output = Logits(array(logits))
    output.start_finding_likeliest(16)
    found = output.likeliest
    for tokens, probs, expected in zip(found.tokens, found.probs, peaks, strict=True):
        assert tokens[:4] == expected.tolist() and len(tokens) == min(vocab, 16)
        weights = np.exp(-np.arange(len(expected)))
        assert probs[:4] == pytest.approx(weights / weights.sum(), abs=0.01)


def test_a_pass_still_waits_once_and_no_row_leaves_the_device(monkeypatch):
    logits, waits = mx.random.normal((8, 131_072)), []
    monkeypatch.setattr(mx, "eval", lambda *arrays: waits.append(arrays))
    monkeypatch.setattr(logits_module, "to_numpy", None)
    output = Logits(logits)
    output.start_finding_likeliest(16)
    output.wait()
    ((best, highest, likeliest, rows),) = waits
    assert rows is logits  # no copy is made
    assert max(x.size for x in (best, highest, *likeliest)) == 8 * 16


def wanderer():
    """A model that cycles through each token's three followers, and ranks all three highly."""

    def rule(seen):
        logits = np.zeros(60)
        options = random.Random(seen[-1]).sample(range(60), 3)
        logits[options] = 8
        logits[options[seen[:-1].count(seen[-1]) % 3]] = 8.1
        return logits

    return Scripted(rule, vocab=60)


def passes(model, drafter, prompt=(0,), limit=120):
    return list(PromptLookupDecoder(model, drafter).steps(list(prompt), limit))


def blind(*arguments, **options):
    drafter = AutoDrafter(*arguments, **options)
    drafter.n_likeliest = 0
    return drafter


def test_it_guesses_what_the_model_nearly_said_and_the_text_never_had():
    assert len(passes(wanderer(), AutoDrafter(7))) < 0.75 * len(passes(wanderer(), blind(7)))


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("temp", [0, 0.8])
def test_the_reply_is_the_plain_one(backend, temp):
    model, sampler = tiny(backend, vocab=200), Sampler(temp, seed=3)
    plain = generate(model, [1, 2, 3], 60, None, sampler)
    assert generate(model, [1, 2, 3], 60, AutoDrafter(9), sampler) == plain


def test_the_tables_are_bounded_and_drop_the_oldest(monkeypatch):
    monkeypatch.setattr(followers, "MOST_CONTEXTS", 40)
    table = followers.Followers()
    for token in range(100):
        table.learn((token - 2, token - 1, token), dict.fromkeys(range(token, token + 8), 0.1))
        table.learn((0, 0, 0), dict.fromkeys(range(token, token + 8), 0.1))
    assert len(table.entries) == 40 and (99,) in table.entries and (50,) not in table.entries
    assert max(len(entry.probs) for entry in table.entries.values()) == followers.LISTED


@pytest.mark.parametrize("tick, is_used", [(1e-5, True), (0.2, False)])
def test_it_rests_where_the_clock_says_that_it_does_not_pay(monkeypatch, tick, is_used):
    decoder_module = sys.modules[Drafter.__module__]
    monkeypatch.setattr(decoder_module, "perf_counter", count(step=1.0).__next__)
    monkeypatch.setattr(logits_module, "perf_counter", lambda: 0.0)
    monkeypatch.setattr(feedback, "perf_counter", count(step=tick).__next__)
    used = [
        step.output.likeliest is not None for step in passes(wanderer(), AutoDrafter(), limit=200)
    ]
    assert (sum(used) > 0.9 * len(used)) if is_used else (0 < sum(used) < 0.1 * len(used))


def test_with_a_real_model_it_saves_passes_and_its_probabilities_are_true(smol):
    model, tokenizer = load(smol)
    prompt, prior = tokenizer.encode_chat("Why do leaves change colour?"), load_prior(tokenizer)
    steps = passes(model, AutoDrafter(7, prior=prior), prompt, 100)
    again = reciting(prompt, [token for step in steps for token in step.tokens], vocab=49152)
    assert len(steps) < len(passes(again, blind(7, prior=prior), prompt, 100))
    promised = sum(sum(step.draft.probabilities) for step in steps)
    assert sum(len(step.tokens) - 1 for step in steps) == pytest.approx(promised, rel=0.35)
