"""The checks of test_decoder.py, with longer texts, more cases and the CPU kernels."""

from functools import cache

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fakes import BACKENDS, Guessing, generate, oracle, random_trees, tiny
from prompt_lookup import (
    AutoDrafter,
    ModelDrafter,
    NgramDrafter,
    PromptLookup,
    PromptLookupDecoder,
    Sampler,
)
from prompt_lookup.core.logits import to_numpy
from prompt_lookup.model import KVCache

shared_tiny = cache(tiny)
SAMPLERS = [
    Sampler(),
    Sampler(repetition_penalty=1.5),
    Sampler(temp=1.0, seed=1),
    Sampler(temp=0.8, top_p=0.9, top_k=8, min_p=0.05, repetition_penalty=1.2, seed=2),
]
DRAFTERS = [PromptLookup, NgramDrafter, AutoDrafter, lambda: AutoDrafter(15)]


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    return request.param


def logits_without_a_cache(model, text):
    return to_numpy(model(text, model.make_cache()))


@pytest.mark.slow
@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(
    prompt=st.lists(st.integers(0, 23), min_size=1, max_size=12),
    window=st.sampled_from([None, 1, 4, 9]),
    sampler=st.sampled_from(SAMPLERS),
    limit=st.integers(1, 24),
    random=st.randoms(use_true_random=True),
)
def test_any_tree_of_guesses_gives_the_plain_output(
    backend, prompt, window, sampler, limit, random
):
    """Explore random prompts, sliding windows, samplers, token limits and draft trees."""
    model = shared_tiny(backend, window)
    plain = generate(model, prompt, limit, sampler=sampler)
    assert generate(model, prompt, limit, random_trees(prompt + plain, random), sampler) == plain


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [SAMPLERS[0], SAMPLERS[-1]])
def test_every_drafter_gives_the_plain_output(backend, sampler):
    model, prompt = shared_tiny(backend), [1, 2, 3, 4, 5] * 4
    limit = 16
    plain = generate(model, prompt, limit, sampler=sampler)
    small = ModelDrafter(shared_tiny(backend, 4), sampler=sampler)
    both = AutoDrafter(draft_model=shared_tiny(backend, 4), sampler=sampler)
    for drafter in [small, both, *(make() for make in DRAFTERS), *map(PromptLookup, (0, 1, 4))]:
        assert generate(model, prompt, limit, drafter, sampler) == plain


@pytest.mark.slow
@pytest.mark.parametrize("window, prompt_length", [(4, 3), (4, 4), (4, 5), (4, 20), (8, 2)])
def test_rejected_rows_leave_no_trace_past_the_window(backend, window, prompt_length):
    model, prompt = shared_tiny(backend, window), list(range(prompt_length))
    text = prompt + generate(model, prompt, limit := 26)
    reference = logits_without_a_cache(model, text)

    def wrong_at(miss):
        def guess(seen):
            return [(t + (i == miss)) % 24 for i, t in enumerate(text[len(seen) :][:10])]

        return Guessing(guess)

    for miss in (0, 1, 4, 9, 10):
        steps = PromptLookupDecoder(model, wrong_at(miss)).steps(prompt, limit)
        kept = np.concatenate([step.logits[step.rows] for step in steps])
        np.testing.assert_allclose(kept, reference[len(prompt) - 1 : -1], atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "dtype, bits, tolerance",
    [
        (mx.float32, None, 1e-3),
        (mx.float16, None, 0.1),
        (mx.bfloat16, None, 0.6),
        (mx.float16, 4, 0.1),
    ],
)
def test_in_pure_mlx_only_a_near_tie_can_flip(dtype, bits, tolerance):
    model, prompt = tiny(dtype=dtype, bits=bits, vocab=64), [1, 2, 3]
    drafted = generate(model, prompt, 40, AutoDrafter(7))
    cache = model.make_cache()
    for rows, picked in zip([prompt, *([t] for t in drafted)], drafted, strict=False):
        logits = to_numpy(model(rows, cache))[-1]
        cache.keep(range(len(rows)))
        assert logits.max() - logits[picked] <= tolerance


@pytest.mark.slow
def test_a_draft_may_cross_a_growth_of_the_cache(backend, monkeypatch):
    monkeypatch.setattr(KVCache, "GROWTH", 16)
    model, limit = shared_tiny(backend), 290  # past the CPU cache's growth too
    text = [1, *generate(model, [1], limit, PromptLookup())]
    assert logits_without_a_cache(model, text[:-1]).argmax(axis=-1).tolist() == text[1:]
    assert generate(model, [1], limit, oracle(text, 10)) == text[1:]


def test_a_draft_is_shortened_to_the_room_left_in_the_context(backend):
    model, prompt = tiny(backend, context=32), [1] * 29
    plain = generate(model, prompt, 50)
    assert len(plain) == 3
    assert generate(model, prompt, 50, oracle(prompt + plain + [0] * 10, 10)) == plain
