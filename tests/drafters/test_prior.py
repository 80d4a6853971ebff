"""The prior, and what `auto` keeps in the cache folder."""

import lzma
import random

import numpy as np
import pytest

from benchmarks.fit_auto import fit
from benchmarks.replay import Recording, read_curves, replay
from folders import ROOT
from prompt_lookup import AutoDrafter, Budget, load_prior
from prompt_lookup.drafters import prior
from prompt_lookup.drafters.stored.budget import RememberedBudget
from prompt_lookup.drafters.stored.prior import SEPARATOR, _read_or_index
from scripts.pack_corpus import is_fit

CORPUS = ROOT / "prompt_lookup" / "data" / "corpus.txt.xz"
TIDES = (ROOT / "examples" / "tides.txt").read_text("utf-8")
EXAMPLES = "".join(path.read_text("utf-8") for path in sorted((ROOT / "examples").glob("*.*")))
FINNISH = (
    "Vuorovesi syntyy, kun kuun ja auringon vetovoima liikuttaa merten vesimassoja. Itämerellä "
    "ilmiö jää pieneksi, koska allas on matala ja salmet ovat kapeita. Valtamerten rannikoilla "
    "vedenpinta voi kuitenkin nousta useita metrejä kahdesti vuorokaudessa, ja kalastajien on "
    "suunniteltava lähtönsä sen mukaan. Laskuveden aikaan rannalta paljastuu simpukoita, rapuja "
    "ja leviä, joita linnut saapuvat syömään suurina parvina. "
)


def score(tokenizer, prompt, reply, curve, use_prior):
    reply = Recording(tokenizer.encode_chat(prompt), tokenizer.encode(reply, bos=False))
    options = {"prior": load_prior(tokenizer) if use_prior else None}
    last = replay([reply] * 3, AutoDrafter, read_curves()[curve], **options)[-1]
    return last.figures()["modelled_speedup"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "prompt, reply, curve, least",
    [
        ("Tides?", TIDES, "m5-max-4bit", 1.02),
        ("Tides?", TIDES, "flat", 1.02),
        (EXAMPLES, EXAMPLES, "m5-max-4bit", 0.97),
        ("Kerro.", FINNISH, "m5-max-4bit", 0.99),
    ],
    ids=["new text", "new text and free rows", "a copy", "another language"],
)
def test_the_prior_helps_new_text_and_harms_no_other(tokenizer, curve, prompt, reply, least):
    with_it, without = (score(tokenizer, prompt, reply, curve, use) for use in (True, False))
    assert with_it > least * without


def test_the_longest_known_context_decides():
    rng = random.Random(0)
    phrases = [[1, 2, 3, 10], [4, 2, 3, 11], [4, 2, 3, 11]] * 50
    ids = [token for phrase in phrases for token in [rng.randrange(20, 60), *phrase]]
    after = prior.Prior(prior.count_ngrams(np.array(ids))).after
    assert [next(iter(after(path))) for path in ([1, 2, 3], [4, 2, 3], [99, 2])] == [10, 11, 3]
    assert all(0.1 < sum(after(path).values()) <= 1.001 for path in ([], [99], [1, 2, 3]))


@pytest.mark.slow
def test_the_index_is_built_once_and_again_only_if_it_is_damaged(tmp_path, monkeypatch, tokenizer):
    builds, count = [], prior.count_ngrams
    monkeypatch.setattr(prior, "count_ngrams", lambda ids: builds.append(1) or count(ids))
    monkeypatch.setattr(lzma, "decompress", lambda _: EXAMPLES.encode())  # a small corpus
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    built, stored = _read_or_index(tokenizer), _read_or_index(tokenizer)
    expected = built.after([5])
    paths = [tokenizer.encode(text) for text in ("It is one of the", "for i in", "Here is a")]
    assert [*map(stored.after, paths)] == [*map(built.after, paths)] and len(builds) == 1
    (path,) = tmp_path.glob("*/priors/*")
    path.write_bytes((data := path.read_bytes())[:9000] + b"damage" + data[9006:])
    assert _read_or_index(tokenizer).after([5]) == expected and len(builds) == 2
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))  # a file, so nothing can be written there
    assert _read_or_index(tokenizer).after([5]) == expected


def test_a_cost_curve_is_remembered_for_its_own_model_alone(tmp_path, monkeypatch):
    def choice(budget):
        return budget.choose([0.5] * 31)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    budget = RememberedBudget("linear")
    for n in [0, 1, 3, 7, 8, 15, 16, 31] * 8:  # both sides of each step that it expects
        budget.learn(n, 1.0 + n)
    assert choice(RememberedBudget("linear")) == 0
    assert choice(RememberedBudget("another")) == choice(Budget()) > 0
    next(tmp_path.glob("*/costs/*")).write_text("damage")
    assert choice(RememberedBudget("linear")) == choice(Budget())


@pytest.mark.slow
def test_the_corpus_is_small_labelled_and_free_of_contact_details():
    assert CORPUS.stat().st_size <= 1_500_000
    assert "model-written" in CORPUS.with_name("README.md").read_text()
    assert all(map(is_fit, lzma.decompress(CORPUS.read_bytes()).decode().split(SEPARATOR)))
    for detail in ("a@example.org", "www.example", "(555) 010-0199", "12 Elm Street", "10.0.0.1"):
        assert not is_fit(f"You can reach us at {detail} any day.")


def test_the_fit_finds_the_weights_behind_its_examples():
    rng = np.random.default_rng(0)
    features, weights = rng.normal(size=(20_000, 3)), np.array([1.0, -2.0, 0.0])
    picked = rng.random(20_000) < 1 / (1 + np.exp(-features @ weights))
    assert fit(features, picked) == pytest.approx(weights, abs=0.1)


def test_where_each_row_costs_a_whole_pass_little_is_spent_on_trying_again(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    budget, wasted = RememberedBudget("linear"), []
    for _ in range(2000):
        n = budget.choose([0.6**depth for depth in range(1, 32)])
        budget.learn(n, 1.0 + n)
        wasted.append(n)
    assert 0 < sum(wasted[200:]) < 0.01 * len(wasted)
