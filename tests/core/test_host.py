"""The device is not kept waiting: one wait in a pass, and the rest of the work while it runs."""

import mlx.core as mx
import numpy as np
import pytest

from benchmarks.replay import Recording, read_curves, replay
from fakes import Scripted, engine_for, finish, tiny
from families import KINDS, new_model, runner, wrapped
from prompt_lookup import AutoDrafter, Drafter, Grammar, PromptLookupDecoder, Sampler
from prompt_lookup.cli.screen import Screen
from prompt_lookup.core import noise
from prompt_lookup.core.runner import Runner, Traits
from prompt_lookup.drafters.followers import Followers
from prompt_lookup.engine.request import Request


def by_sorting(sampler, logits, position):
    """The definition of a seed's text, which every release keeps."""
    weights = np.exp((logits.astype(np.float64) - logits.max()) / sampler.temp)
    ranked = np.sort(weights)[::-1][: sampler.top_k or None]
    mass = ranked.cumsum()
    weights[weights < ranked[np.searchsorted(mass, sampler.top_p * mass[-1])]] = 0
    weights[weights < sampler.min_p] = 0
    waits = np.random.default_rng([sampler.seed, position]).standard_exponential(len(weights))
    return (weights / waits).argmax()


@pytest.mark.parametrize("vocab", [7, 300, 5003])
def test_a_seed_gives_the_token_that_sorting_the_whole_vocabulary_would(vocab):
    rng = np.random.default_rng(vocab)
    for position in range(600):
        logits = rng.normal(0, rng.choice([0.3, 3]), vocab).astype(np.float32)
        logits = logits.round() if position % 5 == 0 else logits  # many ties, as in 16 bits
        logits[1:][rng.random(vocab - 1) < rng.choice([0, 0.9])] = -np.inf
        top_p, top_k = rng.choice([0, 0.31, 0.93, 1]), int(rng.choice([0, 0, 1, 20, 400]))
        sampler = Sampler(rng.choice([0.2, 1, 3]), top_p, top_k, rng.choice([0, 0, 0.2]), seed=3)
        noise.draw_ahead(3, range(position, position + 2), vocab)
        assert sampler(logits, [0] * position) == by_sorting(sampler, logits, position)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family, settings",
    [
        (None, {}),
        (None, {"sampler": Sampler(1.0, 0.9, 20, repetition_penalty=1.2)}),
        (None, {"sampler": Sampler(prompt_length=3, frequency_penalty=1.0), "logprobs": 2}),
        (None, {"grammar": {"type": "string", "minLength": 500}}),
        *((family, {"sampler": Sampler(1.0, 0.9, 20)}) for family in KINDS.values()),
    ],
    ids=["greedy", "sampled", "penalised", "schema", *KINDS],
)
def test_a_pass_waits_for_the_device_once(tokenizer, monkeypatch, family, settings):
    model = wrapped(new_model(family, vocab_size=2000)[0]) if family else tiny(vocab=2000)
    model.eos_ids = frozenset([2])
    if "grammar" in settings:
        settings = {"grammar": Grammar(tokenizer, settings["grammar"])}
    engine, waits, wait = engine_for(model, tokenizer, lambda: AutoDrafter(5)), [], mx.eval
    reply = engine.submit(Request([5, 6, 7], 15, **settings))
    engine.step()
    monkeypatch.setattr(mx, "eval", lambda *arrays: waits.append(1) or wait(*arrays))
    finish(engine)
    assert len(waits) == reply.passes > 1


def test_most_layers_of_an_mlx_lm_model_are_built_while_the_device_works(monkeypatch):
    model = wrapped(new_model("phi3", num_hidden_layers=10)[0])
    steps, events = PromptLookupDecoder(model, Drafter()).steps([1, 2], 2), []
    next(steps)
    layer = type(model.target.inner.layers[1])
    build, start = layer.__call__, mx.async_eval
    monkeypatch.setattr(layer, "__call__", lambda *args: events.append("built") or build(*args))
    monkeypatch.setattr(mx, "async_eval", lambda *args: events.append("started") or start(*args))
    next(steps)
    assert events[:2] == ["built", "started"] and events.count("built") == 10


def test_the_prompt_is_indexed_before_its_logits_are_waited_for(monkeypatch):
    drafter, indexed, wait = AutoDrafter(3), [], mx.eval
    steps = PromptLookupDecoder(runner("phi3"), drafter).steps([1, 2, 3], 2)
    monkeypatch.setattr(
        mx, "eval", lambda *x: indexed.append(len(drafter.text_index.tokens)) or wait(*x)
    )
    next(steps)
    assert indexed[0] == 3


def test_learning_that_is_put_off_comes_to_the_same():
    rng, eager, lazy = np.random.default_rng(0), Followers(), Followers()
    for _ in range(200):
        path, probs = tuple(rng.integers(3, size=3).tolist()), {int(rng.integers(9)): rng.random()}
        for table in (eager, lazy):
            table.learn(path, probs)
        eager.catch_up()
        asked = tuple(rng.integers(3, size=3).tolist())
        assert lazy.after(asked) == eager.after(asked)
    assert dict(lazy.entries) == dict(eager.entries)


def test_a_new_drafter_wastes_few_passes_of_a_copy_where_rows_are_cheap():
    text = np.random.default_rng(0).permutation(300).tolist()
    sized, fixed = (
        replay([Recording(text, text)], AutoDrafter, read_curves()["flat"], n_draft=n)[0].passes
        for n in (None, 31)
    )
    assert sized <= fixed + 2


@pytest.mark.parametrize("flags, ahead", [([], 1), (["--stop", "never"], 0)])
def test_main_py_prints_a_pass_while_the_device_runs_the_next(
    command, tokenizer, monkeypatch, flags, ahead
):
    model, seen = Scripted(lambda text: 2000 + len(text), vocab=32768), []
    loaded = Runner(model, Traits(is_async=True)), tokenizer
    monkeypatch.setattr("prompt_lookup.runners.load.load", lambda *_: loaded)
    monkeypatch.setattr(Screen, "_print", lambda *_: seen.append(len(model.rows_fed)))
    command("main", "--prompt", "Hi", "-m", 5, "--drafter", "none", *flags)
    assert seen[:5] == [1, 2 + ahead, 3 + ahead, 4 + ahead, 5]
