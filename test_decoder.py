"""What the decoder promises. Nothing here needs a download: pytest test_decoder.py

tests/test_decoder_at_length.py runs the same tests for longer, and on the CPU kernels too.
"""

from collections import Counter
from functools import cache

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from by_the_book import mistral_by_the_book
from fakes import Guessing, Scripted, fed, generate, reciting, tiny
from prompt_lookup import (
    AutoDrafter,
    Draft,
    Drafter,
    InputError,
    ModelDrafter,
    NgramDrafter,
    PromptLookup,
    PromptLookupDecoder,
    Sampler,
)
from prompt_lookup.decoder import Generation, decode
from prompt_lookup.logits import to_numpy
from prompt_lookup.model import KVCache

seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)
shared_tiny = cache(tiny)

SAMPLERS = [
    Sampler(),
    Sampler(repetition_penalty=1.5),
    Sampler(temp=1.0, seed=1),
    Sampler(temp=0.8, top_p=0.9, top_k=8, min_p=0.05, repetition_penalty=1.2, seed=2),
]
DRAFTERS = [PromptLookup, NgramDrafter, AutoDrafter, lambda: AutoDrafter(15)]


@pytest.fixture(scope="module")
def backend():
    return "pure-mlx"


@pytest.fixture(scope="module")
def effort():
    """How many times longer than the shortest the long tests run."""
    return 1


def oracle(text, n):
    """Drafts the next `n` tokens of `text`."""
    return Guessing(lambda seen: text[len(seen) : len(seen) + n])


def counting():
    return Scripted(lambda seen: (seen[-1] + 1) % 100)


def logits_without_a_cache(model, text):
    return to_numpy(model(text, model.make_cache()))


# The output is that of plain decoding.


def test_any_tree_of_guesses_gives_the_plain_output(backend, effort):
    cases = given(
        prompt=st.lists(st.integers(0, 23), min_size=1, max_size=12),
        window=st.sampled_from([None, 1, 4, 9]),
        sampler=st.sampled_from(SAMPLERS),
        limit=st.integers(1, 24),
        random=st.randoms(use_true_random=True),
    )

    def check(prompt, window, sampler, limit, random):
        check_any_tree(backend, prompt, window, sampler, limit, random)

    settings(seeded, max_examples=12 * effort)(cases(check))()


def check_any_tree(backend, prompt, window, sampler, limit, random):
    model = shared_tiny(backend, window)
    plain = generate(model, prompt, limit, sampler=sampler)

    def any_tree(seen):
        future = (prompt + plain)[len(seen) :] + [0] * 20
        tokens, parents, depths = [], [], [0]
        for row in range(random.randrange(14)):
            parent = random.choice([row, random.randint(0, row)])
            right, wrong = future[depths[parent]], random.randrange(24)
            hostile = random.choice([-1, 24, 10**9])
            tokens += random.choices([right, wrong, hostile], [30, 12, 1])
            parents.append(parent)
            depths.append(depths[parent] + 1)
        return Draft(tokens, parents)

    assert generate(model, prompt, limit, Guessing(any_tree), sampler) == plain


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_every_drafter_gives_the_plain_output(backend, effort, sampler):
    model, prompt = shared_tiny(backend), [1, 2, 3, 4, 5] * 4
    limit = 8 if effort == 1 else 12 * effort
    plain = generate(model, prompt, limit, sampler=sampler)
    small = ModelDrafter(shared_tiny(backend, 4), sampler=sampler)
    both = AutoDrafter(draft_model=shared_tiny(backend, 4), sampler=sampler)
    for drafter in [small, both, *(make() for make in DRAFTERS), *map(PromptLookup, (0, 1, 4))]:
        assert generate(model, prompt, limit, drafter, sampler) == plain


@pytest.mark.parametrize("window, prompt_length", [(4, 3), (4, 4), (4, 5), (4, 20), (8, 2)])
def test_rejected_rows_leave_no_trace_past_the_window(backend, effort, window, prompt_length):
    model, prompt = shared_tiny(backend, window), list(range(prompt_length))
    text = prompt + generate(model, prompt, limit := 15 + 9 * effort)
    reference = logits_without_a_cache(model, text)

    def wrong_at(miss):
        def guess(seen):
            return [(t + (i == miss)) % 24 for i, t in enumerate(text[len(seen) :][:10])]

        return Guessing(guess)

    for miss in (0, 1, 4, 9, 10):
        steps = PromptLookupDecoder(model, wrong_at(miss)).steps(prompt, limit)
        kept = np.concatenate([step.logits[step.rows] for step in steps])
        np.testing.assert_allclose(kept, reference[len(prompt) - 1 : -1], atol=2e-3)


@pytest.mark.parametrize(
    "dtype, bits, tolerance",
    [
        (mx.float32, None, 1e-3),
        (mx.float16, None, 0.1),
        (mx.bfloat16, None, 0.6),
        (mx.float16, 4, 0.1),
    ],
)
def test_in_pure_mlx_only_a_near_tie_can_flip(effort, dtype, bits, tolerance):
    model, prompt = tiny(dtype=dtype, bits=bits, vocab=64), [1, 2, 3]
    drafted = generate(model, prompt, 20 * effort**2, AutoDrafter(7))
    cache = model.make_cache()
    for rows, picked in zip([prompt, *([t] for t in drafted)], drafted, strict=False):
        logits = to_numpy(model(rows, cache))[-1]
        cache.keep(range(len(rows)))
        assert logits.max() - logits[picked] <= tolerance


def test_sampling_keeps_the_model_s_probabilities_whatever_is_drafted(effort):
    model = Scripted(lambda seen: np.log([0.5, 0.3, 0.2]), vocab=3)
    n = 4000 * effort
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


# A pass keeps the matched guesses and one token more.


@pytest.mark.parametrize(
    "guesses, emitted",
    [([], [2]), ([9, 3, 4], [2]), ([2, 9, 4], [2, 3]), ([2, 3, 9], [2, 3, 4]), ([2, 3], [2, 3, 4])],
)
def test_a_pass_keeps_the_matched_prefix_and_one_corrected_token(guesses, emitted):
    steps = PromptLookupDecoder(counting(), Guessing(lambda _: guesses)).steps([0])
    assert [next(steps).tokens, next(steps).tokens] == [[1], emitted]


def test_a_tree_is_followed_down_the_branch_that_matches():
    tree = Draft(tokens=[7, 2, 3, 8, 3], parents=[0, 0, 1, 2, 2])
    steps = PromptLookupDecoder(Scripted(lambda s: s[-1] + 1), Guessing(lambda _: tree)).steps([0])
    next(steps)
    step = next(steps)
    assert (step.rows, step.tokens) == ([0, 2, 5], [2, 3, 4])


def test_every_pass_emits_a_token_even_if_the_pick_depends_on_the_row_count():
    model = Scripted(lambda seen: model.rows_fed[-1])
    assert len(generate(model, [0], 30, Guessing(lambda seen: [50] * (len(seen) % 5)))) == 30
    assert len(model.rows_fed) == 30


# Stopping.


def test_stops_at_eos_inside_an_accepted_draft():
    prompt, eos = [1, 2, 3, 99, 4, 5, 1], 99
    model = reciting(prompt, [2, 3, eos, 4, 5, 1], eos=[eos])
    assert generate(model, prompt, 50, PromptLookup(n_draft=4)) == [2, 3]
    assert model.rows_fed == [7, 5]


@pytest.mark.parametrize("limit", range(-1, 13))
def test_stops_at_exactly_the_limit_with_no_eos_defined(limit):
    text = list(range(40))
    assert (
        generate(reciting([0], text[1:]), [0], limit, oracle(text, 10)) == text[1:][: max(limit, 0)]
    )


def test_a_draft_is_shortened_to_the_room_left_in_the_context(backend):
    model, prompt = tiny(backend, context=32), [1] * 29
    plain = generate(model, prompt, 50)
    assert len(plain) == 3
    assert generate(model, prompt, 50, oracle(prompt + plain + [0] * 10, 10)) == plain


@pytest.mark.parametrize("prompt", [[], [1] * 32, [100], [-1]])
def test_a_prompt_that_cannot_run_is_refused(prompt):
    for limit in (5, 0):
        with pytest.raises(InputError):
            generate(Scripted(len, context=32), prompt, limit)


# The cache.


def test_a_draft_may_cross_a_growth_of_the_cache(backend, effort, monkeypatch):
    monkeypatch.setattr(KVCache, "GROWTH", 16)
    model, limit = shared_tiny(backend), 58 * effort  # at length, past the CPU cache's growth too
    text = [1, *generate(model, [1], limit, PromptLookup())]
    assert logits_without_a_cache(model, text[:-1]).argmax(axis=-1).tolist() == text[1:]
    assert generate(model, [1], limit, oracle(text, 10)) == text[1:]


@pytest.mark.parametrize("length", [1, 2, 7, 8, 9, 64])
def test_the_prompt_is_read_in_chunks_with_logits_for_its_last_token_only(backend, length):
    model, prompt = tiny(backend), [i * 7 % 24 for i in range(length)]
    whole = generate(model, prompt, 10)
    model.prefill_step, done = 8, []
    steps = list(PromptLookupDecoder(model).steps(prompt, 10, lambda n, total: done.append(n)))
    assert done == [*range(8, length, 8), length]
    assert (steps[0].logits.shape, steps[0].rows) == ((1, 24), [0])
    assert [token for step in steps for token in step.tokens] == whole


@pytest.mark.parametrize("make", [PromptLookup, NgramDrafter])
def test_a_decoder_left_in_mid_draft_starts_its_next_prompt_afresh(make):
    model = shared_tiny()
    used = PromptLookupDecoder(model, make())
    abandoned = used.generate([1, 2, 3, 4] * 20, 40)
    for _ in range(37):
        next(abandoned)
    abandoned.close()

    def trace(decoder):
        return [(step.draft, step.tokens) for step in decoder.steps([1, 2, 5, 6] * 4, 40)]

    assert trace(used) == trace(PromptLookupDecoder(model, make()))


def test_a_shared_prefix_is_not_read_again():
    model = Scripted(lambda seen: sum(seen) % 100)
    decoder, first = PromptLookupDecoder(model), list(range(50))
    second = [*first, *decoder.generate(first, 10), 7, 8, 9]
    for prompt, rows in [(second, 4), (second, 1), (first[:30] + [5, 5], 2)]:
        fresh = generate(model, prompt, 5)
        model.rows_fed.clear()
        assert list(decoder.generate(prompt, 5)) == fresh
        assert model.rows_fed[0] == rows


def begun(model, prompt, limit, drafter=None, sampler=None):
    choices = drafter or Drafter(), sampler or Sampler()
    return Generation(model, model.make_cache(), prompt, limit, *choices)


def test_a_cache_is_handed_on_from_one_reply_to_the_next():
    decoder = PromptLookupDecoder(counting())
    next(decoder.steps([1, 2]))
    first = decoder._last.cache
    next(decoder.steps([1, 2]))
    assert decoder._last.cache is first


def test_room_is_made_for_a_whole_prompt_at_its_first_chunk(monkeypatch):
    monkeypatch.setattr(KVCache, "GROWTH", 2)
    model, sizes = tiny(), []
    model.prefill_step = 4
    reply = begun(model, [1] * 20, 1)
    list(decode(reply, lambda: sizes.append(reply.cache.nbytes)))
    assert sizes == [reply.cache.nbytes] * 5


def test_the_cache_refuses_to_rewind_forwards_or_below_zero():
    shared_tiny().make_cache().truncate(0)
    for length in (-1, 1):
        with pytest.raises(ValueError):
            shared_tiny().make_cache().truncate(length)


# The model and the sampler are right. A mistake in them would change plain decoding too.


@pytest.mark.parametrize("window", [None, 1, 3, 6, 7])
@pytest.mark.parametrize("options", [{}, {"qkv_bias": True, "qk_norm": True, "tied": True}])
def test_the_logits_are_those_of_the_textbook_s_mistral(window, options):
    model, text = tiny(window=window, **options), [3, 1, 4, 1, 5, 9, 2]
    expected, cache = mistral_by_the_book(model, text), model.make_cache()
    for start, end in [(0, 3), (3, 4), (4, 7)]:
        logits = to_numpy(model(text[start:end], cache))
        np.testing.assert_allclose(logits, expected[start:end], atol=2e-3)
        cache.keep(range(end - start))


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


# Trouble in a pass.


def test_a_pass_that_a_guess_made_overflow_is_run_again_without_guesses():
    model = Scripted(lambda seen: [np.nan] * 100 if 66 in seen else seen[-1] + 1)
    assert generate(model, [0], 4, Guessing(lambda _: [66])) == [1, 2, 3, 4]
    model.rows_fed.clear()
    with pytest.raises(InputError, match="not finite"):
        generate(model, [65], 4)
    assert model.rows_fed == [1, 1]


@pytest.mark.parametrize("failing_pass", [0, 1, 2])
def test_a_cache_is_not_used_again_after_a_pass_was_broken_off(failing_pass):
    class Failing(Scripted):
        def __call__(self, tokens, cache, *args, **options):
            if len(self.rows_fed) == failing_pass:
                self.rows_fed.append(0)
                cache.tokens[:] = [50] * (len(cache.tokens) or 1)
                raise KeyboardInterrupt
            return super().__call__(tokens, cache, *args, **options)

    decoder = PromptLookupDecoder(Failing(lambda seen: sum(seen) % 100), Drafter())
    decoder.model.prefill_step = 2
    with pytest.raises(KeyboardInterrupt):
        list(decoder.generate([1, 2, 3], 3))
    assert list(decoder.generate([1, 2, 3], 3)) == [6, 12, 24]


# A draft is cut to what the pass can check.


def first_draft(model, draft, limit=50):
    steps = PromptLookupDecoder(model, Guessing(lambda _: draft)).steps([0], limit)
    next(steps)
    return next(steps).draft


def test_a_model_that_takes_no_trees_gets_one_chain_and_one_that_takes_no_drafts_none():
    model, tree = counting(), Draft([2, 7, 3, 8], parents=[0, 0, 1, 2])
    assert first_draft(model, tree) == tree
    model.takes_trees = False
    assert first_draft(model, tree) == Draft([2, 3])
    model.takes_drafts = False
    assert first_draft(model, tree) == Draft()


def test_a_draft_fills_the_room_left_and_holds_only_ids_of_the_vocabulary():
    assert first_draft(counting(), Draft([2, 3, 4, 5]), limit=5).tokens == [2, 3, 4]
    assert first_draft(counting(), Draft([-1, 0, 99, 100], [0] * 4)).tokens == [0, 99]


# One object holds one reply.


@pytest.mark.parametrize("chunks", [1, 2, 3])
def test_a_reply_that_is_interrupted_after_any_chunk_of_its_prompt_goes_on_rightly(chunks):
    model = Scripted(lambda seen: sum(seen) % 97)
    model.prefill_step = 1
    reply = begun(model, [1, 2, 3], 4)

    def interrupt():
        if reply.cache.offset == chunks:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        next(decode(reply, interrupt))
    list(decode(reply))
    assert reply.tokens == [1, 2, 3, 6, 12, 24, 48] and model.rows_fed == [1] * 6


def test_a_reply_that_has_lost_its_cache_to_a_later_one_cannot_go_on():
    decoder = PromptLookupDecoder(counting())
    next(earlier := decoder.generate([0]))
    assert list(decoder.generate([5], 0)) == [] and next(earlier) == 2
    next(decoder.generate([5]))
    with pytest.raises(RuntimeError):
        next(earlier)


def test_a_reply_has_256_tokens_unless_told_otherwise():
    decoder = PromptLookupDecoder(counting(), Drafter())
    assert len(list(decoder.generate([0]))) == len(list(decoder.steps([0]))) == 256


def test_a_prompt_may_end_in_eos_and_a_reply_may_be_only_that():
    model = Scripted(lambda seen: seen[-1] + 1, eos=[3])
    assert not begun(model, [3], 2).finished
    assert generate(model, [3], 2) == [4, 5]
    assert generate(model, [2], 2) == []


def test_progress_counts_only_the_part_of_a_prompt_that_is_new():
    decoder, calls = PromptLookupDecoder(counting()), []
    decoder.model.prefill_step = 2
    list(decoder.steps([1, 2, 3], 1))
    steps = list(decoder.steps([1, 2, 3, 9, 9, 9], 2, lambda *read: calls.append(read)))
    assert calls == [(2, 3), (3, 3)] and all(0 < step.seconds < 60 for step in steps)


def test_a_draft_model_samples_as_each_reply_does():
    model = Scripted(lambda seen: [0.0] * 100)
    decoder = PromptLookupDecoder(model, ModelDrafter(model))
    for seed in (1, 2):
        decoder.sampler = Sampler(temp=1.0, seed=seed)
        assert [len(step.tokens) for step in decoder.steps([0], 9)] == [1, 4, 4]


# The plain lookup.


def look_up(text, **options):
    return fed(PromptLookup(**options), text).propose().tokens


def test_lookup_takes_the_first_match_of_the_longest_ngram():
    text = [3, 10, 11, 2, 3, 20, 21, 2, 3, 30, 31, 2, 3]
    assert look_up(text, n_draft=2) == [20, 21]
    assert look_up(text, n_draft=2, most_recent=True) == [30, 31]
    assert look_up(text, n_draft=2, ngram_max=1) == [10, 11]
    assert look_up(text, n_draft=2, ngram_min=3) == []


def test_lookup_checks_all_of_an_ngram_that_is_longer_than_its_key():
    assert look_up([8, 1, 2, 3, 10, 9, 1, 2, 3, 20, 9, 1, 2, 3], n_draft=1, ngram_max=4) == [20]


def test_lookup_skips_a_match_with_a_short_tail_unless_told_otherwise():
    assert look_up([1, 2, 3, 1]) == []
    assert look_up([1, 2, 3, 1], short_tail=True) == [2, 3, 1]


def test_lookup_copies_ten_tokens_after_up_to_three_and_turns_to_a_source_last():
    assert fed(PromptLookup(), [*range(20), 0, 1, 2, 3]).propose() == Draft(
        [*range(4, 14)], matched=3
    )
    drafter = PromptLookup(2)
    drafter.add_source([7, 8, 20, 21])
    assert fed(drafter, [7, 8]).propose().tokens == [20, 21]
    assert fed(drafter, [7, 8, 5, 6, 8], 3).propose().tokens == [5, 6]


@seeded
@given(
    st.lists(st.integers(0, 2), min_size=1, max_size=40),
    st.integers(1, 5),
    st.booleans(),
    st.booleans(),
)
def test_the_index_finds_what_a_scan_would(text, longest, short_tail, most_recent):
    def scan():
        for n in range(longest, 0, -1):
            starts = [i for i in range(n, len(text)) if text[i - n : i] == text[-n:]]
            if starts := [i for i in starts if short_tail or i + 5 <= len(text)]:
                return text[starts[-1 if most_recent else 0] :][:5]
        return []

    options = {"ngram_max": longest, "short_tail": short_tail, "most_recent": most_recent}
    assert look_up(text, n_draft=5, **options) == scan()
