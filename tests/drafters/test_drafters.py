"""What the drafters guess, and how auto sizes its drafts by a clock that the test controls."""

import random
import sys
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.replay import Recording, Score, read_curves, replay
from fakes import Scripted, fed, report_step
from prompt_lookup import (
    AutoDrafter,
    Budget,
    Draft,
    NgramDrafter,
    NgramIndex,
    PromptLookup,
    PromptLookupDecoder,
    Step,
)
from prompt_lookup.core.limits import Limits
from prompt_lookup.drafters import asking
from prompt_lookup.drafters.stored.budget import RememberedBudget
from prompt_lookup.extensions.proposals import usable_guesses

CURVES = read_curves()
seeded = settings(max_examples=100, derandomize=True, deadline=None, database=None)
texts = st.lists(st.integers(0, 3), min_size=2, max_size=60)


@seeded
@given(st.lists(texts, min_size=1, max_size=3), texts, st.integers(1, 9))
def test_the_index_is_right_after_any_rewriting(versions, more, n):
    """Explore texts that replace or extend the indexed text, with a scan as the reference."""
    index = NgramIndex(range(1, 10))
    for text in versions:
        index.update(text)
        index.after(text[-n:])
    index.extend(more)
    text, ngram = text + more, (text + more)[-n:]
    places = range(len(ngram), len(text))
    assert list(index.after(ngram)) == [i for i in places if text[i - len(ngram) : i] == ngram]


def test_long_ngrams_take_no_more_of_the_index_than_short_ones():
    text, short, long = list(range(1000)), NgramIndex(range(1, 5)), NgramIndex(range(1, 33))
    short.extend(text)
    long.extend(text)
    assert len(long.places) == len(short.places)


@seeded
@given(texts, st.integers(1, 60))
def test_ngram_appends_a_commonest_follower_of_the_longest_known_context(text, split):
    """Explore repetitive texts that are split anywhere between the prompt and the reply."""
    draft = fed(NgramDrafter(), text, split).propose().tokens
    assert len(draft) == (7 if text[-1] in text[:-1] else 0)
    for i, guess in enumerate(draft):
        for n in (4, 3, 2, 1):
            context = (text + draft[:i])[-n:]
            counts = Counter(text[j] for j in range(n, len(text)) if text[j - n : j] == context)
            if counts:
                assert counts[guess] == max(counts.values())
                break


@seeded
@given(texts, st.integers(1, 60), texts)
def test_auto_grows_a_tree_best_first_with_no_guess_twice(text, split, source):
    """Explore repetitive prompts, replies and sources, which produce many competing matches."""
    drafter = AutoDrafter(15)
    drafter.add_source(source)
    draft = fed(drafter, text, split).propose()
    assert usable_guesses(drafter.propose(), Limits(vocab_size=4)) == draft
    assert len(set(zip(draft.parents, draft.tokens, strict=True))) == len(draft.tokens) > 0
    assert draft.probabilities == sorted(draft.probabilities, reverse=True)


def test_auto_branches_where_the_text_does_and_prefers_the_longer_match():
    draft = fed(AutoDrafter(12), [1, 2, 3, 10, 11, 2, 3, 20, 21, 1, 2, 3], 5).propose()
    first = [token for token, parent in zip(draft.tokens, draft.parents, strict=True) if not parent]
    assert first[:2] == [10, 20]


@pytest.mark.parametrize("make", [NgramDrafter, lambda: AutoDrafter(15)])
def test_drafting_reads_no_more_of_a_long_text_than_of_a_short_one(make):
    class Counted(list):
        reads = 0

        def __getitem__(self, index):
            found = super().__getitem__(index)
            Counted.reads += len(found) if isinstance(index, slice) else 1
            return found

    def reads(length):
        drafter = fed(make(), [7] * length, length)
        drafter.propose()  # ngram counts a place once, when it first needs it
        report_step(drafter, Step(Draft(), [0], [7], None))
        index, Counted.reads = getattr(drafter, "text_index", None) or drafter._conversation, 0
        index.tokens = Counted(index.tokens)
        places = getattr(index, "_after", None) or index.places
        places.update({ngram: Counted(found) for ngram, found in places.items()})
        assert set(drafter.propose().tokens) == {7}
        return Counted.reads

    assert 0 < reads(32_000) < 1.5 * reads(1000)


@pytest.mark.parametrize("most_recent", [False, True])
@pytest.mark.parametrize("text", [[7] * 32_000, [*range(32_000)]], ids=["one token", "no match"])
def test_the_lookup_runs_no_more_python_for_a_long_text_than_for_a_short_one(text, most_recent):
    """NumPy does the scan, so the Python work does not grow with the text."""

    def lines_run(length):
        drafter = fed(PromptLookup(most_recent=most_recent), text[:length])
        drafter.add_source([-token for token in text[:length]])
        events = []

        def trace(frame, event, _):
            events.append(event)
            return trace

        tracer = sys.gettrace()
        sys.settrace(trace)
        try:
            drafter.propose()
        finally:
            sys.settrace(tracer)
        return events.count("line")

    assert 0 < lines_run(32_000) == lines_run(1000)


def prose(rng, length):
    """Tokens with Zipf's frequencies and no order, so that matches are common and mislead."""
    return rng.choices(range(2000), [1 / rank for rank in range(1, 2001)], k=length)


def copying(rng, text):
    """Return stretches that are copied from `text`, with new tokens between them."""
    starts = [rng.randrange(len(text)) for _ in range(40)]
    return [t for i in starts for t in text[i : i + rng.randrange(12)] + prose(rng, 6)]


def speedup(replies, make, curve):
    score = sum(replay(replies, make, CURVES[curve]), Score())
    return score.tokens / score.cost


@pytest.mark.slow
@pytest.mark.parametrize("curve", CURVES)
def test_auto_beats_or_nears_plain_decoding_and_the_fixed_draft_on_every_curve(curve):
    rng = random.Random(0)
    replies = [Recording(prompt := prose(rng, 400), copying(rng, prompt)) for _ in range(3)]
    steep = {"linear": 0.96, "per-row-4bit": 0.94, "quarter-a-row": 1.1}  # exploring costs more
    floor = max(speedup(replies, PromptLookup, curve), steep.get(curve, 1.2))
    assert speedup(replies, AutoDrafter, curve) > floor


def test_auto_backs_off_while_it_is_wrong_and_returns_for_a_copy():
    rng, sizes = random.Random(0), []
    prompt = prose(rng, 600)

    class Watched(AutoDrafter):
        def on_step(self, step):
            sizes.append((len(self.tokens) - len(step.tokens), len(step.draft.tokens)))
            super().on_step(step)

    replay(
        [Recording(prompt, prose(rng, 400) + prompt[:400])], Watched, lambda rows: 0.7 + 0.3 * rows
    )
    wrong = [n for at, n in sizes if at < 1000]
    assert sum(wrong) < 0.3 * len(wrong)
    assert len(sizes) - len(wrong) < 60


@pytest.mark.slow
def test_a_source_that_is_the_reply_is_copied_and_an_unrelated_one_does_no_harm():
    rng = random.Random(0)
    replies = [Recording(prompt := prose(rng, 400), copying(rng, prompt)) for _ in range(2)]

    def passes(source):
        curve = CURVES["m4-pro-4bit"]
        return sum(replay([r], AutoDrafter, curve, [source(r)])[0].passes for r in replies)

    assert passes(lambda reply: reply.tokens) * 8 < sum(len(r.tokens) for r in replies)
    assert passes(lambda _: prose(rng, 20_000)) < 1.03 * passes(lambda _: [])


def test_no_draft_runs_from_one_source_into_the_next():
    for drafter in (PromptLookup(3, short_tail=True), NgramDrafter(3), AutoDrafter(3)):
        drafter.add_source([1, 2, 3])
        drafter.add_source([4, 5, 6])
        draft = usable_guesses(fed(drafter, [1, 2], 2).propose(), Limits())
        assert draft.tokens[0] == 3 and 1 not in draft.parents


class Machine:
    def __init__(self, noise=0.0):
        self.noise, self.rng, self.budget = noise, random.Random(0), Budget()

    def efficiency(self, cost, probabilities, passes):
        """The rate of the last half of these passes, as a share of the best possible."""
        chosen = []
        for _ in range(passes):
            n = self.budget.choose(probabilities)
            stall = 20 if self.noise and self.rng.random() < 0.05 else 1
            self.budget.learn(n, cost(n + 1) * stall * self.rng.lognormvariate(0, self.noise))
            chosen.append(n)
        rates = [(1 + sum(probabilities[:n])) / cost(n + 1) for n in range(32)]
        late = chosen[passes // 2 :]
        return sum(rates[n] for n in late) / len(late) / max(rates)


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize("noise", [0.0, 0.1])
@pytest.mark.parametrize("confidence", [0.6, 0.97])
def test_the_budget_finds_a_good_size_through_noise_and_stalls(curve, noise, confidence):
    chain = [confidence**depth for depth in range(1, 32)]
    assert Machine(noise).efficiency(CURVES[curve], chain, 200) > (0.8 if noise else 0.9)


def test_the_budget_follows_a_cost_that_changes():
    machine, chain = Machine(), [0.7**depth for depth in range(1, 32)]
    assert machine.efficiency(CURVES["flat"], chain, 300) > 0.9
    assert machine.efficiency(lambda rows: 2 + 0.8 * rows, chain, 600) > 0.9


@pytest.mark.parametrize("busy", [1, 5])
def test_a_remembered_curve_saves_exploring_at_any_load_and_still_adapts(
    tmp_path, monkeypatch, busy
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    first, again, chain = Machine(), Machine(), [0.5**depth for depth in range(1, 32)]
    first.budget = RememberedBudget("model")
    assert first.efficiency(CURVES["linear"], chain, 300) > 0.97
    again.budget = RememberedBudget("model")

    def cost(rows):
        return busy * CURVES["linear"](rows)

    assert again.efficiency(cost, chain, 2) > Machine().efficiency(cost, chain, 2) + 0.05
    assert again.efficiency(lambda rows: busy * CURVES["flat"](rows), chain, 600) > 0.85


def test_auto_drafts_chains_for_a_model_that_takes_no_trees():
    def drafts(trees):
        model = Scripted(lambda seen: hash(tuple(seen)) % 4)
        model.takes_trees = trees
        return [s.draft for s in PromptLookupDecoder(model, AutoDrafter(6)).steps([0, 1, 2], 60)]

    assert any(d.parents != list(range(len(d.tokens))) for d in drafts(True))
    assert all(d.parents == list(range(len(d.tokens))) for d in drafts(False))
    assert sum(len(d.tokens) == 6 for d in drafts(False)) > 20


@pytest.mark.parametrize("seconds, is_asked", [(0.05, True), (3.0, False)])
def test_the_small_model_is_asked_for_new_text_if_it_is_cheap_and_never_for_a_copy(
    monkeypatch, seconds, is_asked
):
    text, now, asked = [*range(100), *range(100, 200), *range(100)], [0.0], []

    def model(cost, calls):
        class Timed(Scripted):
            def __call__(self, tokens, cache, *args, **options):
                now[0] += cost
                calls.append(cache.offset)
                return super().__call__(tokens, cache, *args, **options)

        return Timed(lambda seen: text[len(seen) % 300], vocab=200)

    for module in (asking, sys.modules[Draft.__module__]):
        monkeypatch.setattr(module, "perf_counter", lambda: now[0])
    drafter = AutoDrafter(draft_model=model(seconds, asked))
    assert list(PromptLookupDecoder(model(1, []), drafter).generate(text[:100], 200)) == text[100:]
    assert (sum(120 < at < 200 for at in asked) > 40) == is_asked
    assert not [at for at in asked if at > 240]


@pytest.mark.parametrize("curve", ["mma-4bit-estimate", "m5-4bit-estimate"])
def test_the_budget_finds_the_far_side_of_a_step(curve):
    machine, probs = Machine(), [0.4, 0.2, 0.12, 0.1, 0.08, 0.06, 0.05, *[0.03] * 24]
    assert machine.efficiency(CURVES[curve], probs, 300) > 0.95


def test_dear_trees_do_not_shrink_chains_nor_cheap_chains_grow_trees():
    budget, probs, late = Budget(), [0.5, 0.3, 0.2, 0.15, 0.1, 0.1, 0.1, *[0.0] * 24], {}
    for turn in range(600):
        is_tree = budget.is_tree = turn % 2 == 0
        n = late[is_tree] = budget.choose(probs)
        budget.learn(n, (1 + 0.02 * n) * (2 if is_tree and n > 3 else 1))
    assert late[True] <= 3 and late[False] >= 6


def test_the_wait_for_a_new_kernel_is_not_learnt_as_the_cost_of_a_draft():
    def sizes(wait):
        budget, built, chosen = Budget(), set(), []
        for _ in range(40):
            n = budget.choose([0.95**depth for depth in range(1, 32)])
            kernel = max(first for first in (1, 2, 3, 4, 9, 17) if first <= n + 1)
            budget.learn(n, CURVES["m5-4bit-estimate"](n + 1) + wait * (kernel not in built))
            built.add(kernel)
            chosen.append(n)
        return chosen

    assert sizes(wait=4.0) == sizes(wait=0.0) and max(sizes(wait=4.0)) >= 15


@pytest.mark.parametrize("seed", range(4))
def test_the_budget_finds_that_three_rows_cost_less_than_two(seed):
    machine, weak_guesses = Machine(0.03), [0.35 * 0.75**rank for rank in range(31)]
    machine.rng.seed(seed)
    assert machine.efficiency(CURVES["m1-4bit-estimate"], weak_guesses, 200) > 0.85
