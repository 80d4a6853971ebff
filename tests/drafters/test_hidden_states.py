"""A drafter of one's own can use the model, its tokenizer and its hidden states."""

import json
import sys

import numpy as np
import pytest

import prompt_lookup as pl
from examples import medusa
from examples.similar_states import SimilarStates
from fakes import BACKENDS, Scripted, generate, tiny
from prompt_lookup.core.logits import to_numpy

PROMPT = [5, 9, 2, 7, 7, 1, 20, 4, 11, 8, 3]
NEEDS_BOTH = """
from prompt_lookup import Draft, HiddenStateDrafter

class Mine(HiddenStateDrafter):
    def __init__(self, model, tokenizer):
        self.size = model.args.hidden_size
        self.guess = tokenizer.encode("a")[-1]

    def propose(self):
        assert self.hidden_states.shape == (len(self.tokens) - 1, self.size)
        return Draft([self.guess])
"""


class Forking(pl.HiddenStateDrafter):
    """Every token is a guess, so the accepted row is rarely next to row 0."""

    def propose(self):
        return pl.Draft(list(range(24)), [0] * 24)

    def on_step(self, step):
        np.testing.assert_allclose(self.logits_of(self.pass_states), step.logits, atol=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_states_are_those_of_the_text_in_every_turn(backend):
    model, drafter = tiny(backend), Forking()
    model.prefill_step = 4
    decoder = pl.PromptLookupDecoder(model, pl.Drafter())
    list(decoder.generate(PROMPT, 2))  # this leaves a cached prefix that has no states
    decoder.drafter = drafter
    generations = []
    for prompt in (PROMPT, PROMPT[:7] + [1, 2, 3]):
        steps = decoder.steps(prompt, 9, on_wait=generations.append)
        assert [token for step in steps for token in step.tokens] == generate(model, prompt, 9)
        expected = to_numpy(model.hidden_states(drafter.tokens[:-1], model.make_cache()))
        np.testing.assert_allclose(drafter.hidden_states, expected, atol=1e-4)
    assert generations[-1].cached_tokens == 7


def test_a_model_without_hidden_states_is_refused():
    with pytest.raises(pl.InputError, match="needs hidden states"):
        generate(Scripted(len), [1, 2], 3, Forking())


def test_ranking_by_similarity_copies_from_the_same_context():
    drafter = SimilarStates(2)
    list(pl.PromptLookupDecoder(tiny(), drafter).steps([1, 9, 3, 4, 20, 9, 5, 6, 20], 1))
    drafter.tokens[-1] = 9
    assert drafter.propose().tokens == [5, 6]


def test_a_constructor_gets_the_model_and_the_tokenizer(command, refused, ask, mistral, tmp_path):
    (tmp_path / "mine.py").write_text(NEEDS_BOTH)
    (data := tmp_path / "data").write_text('{"prompt": "a"}\n{"prompt": "b c"}\n')
    mine = f"{tmp_path}/mine.py:Mine"
    reply = ask("Hi", "--drafter", mine)
    assert reply["drafted"] and reply["tokens"] == ask("Hi")["tokens"]
    batch = command("main", "--model", mistral, "--batch", data, "--drafter", mine, "-m", 5)
    assert [json.loads(line)["drafted"] > 0 for line in batch.out.splitlines()] == [True, True]
    (tmp_path / "replies").write_text(json.dumps(reply))
    assert "bench.py run" in refused("bench", "replay", tmp_path / "replies", "--drafter", mine)


@pytest.mark.slow
def test_the_benchmark_runs_such_a_drafter_on_lines_of_a_batch(command, mistral, tmp_path):
    (tmp_path / "mine.py").write_text(NEEDS_BOTH)
    (data := tmp_path / "data").write_text('{"id": 1, "prompt": "a"}\n')
    flags = "--model", mistral, "--data", data, "-m", 4, "--drafters", f"{tmp_path}/mine.py:Mine"
    done = command("bench", "run", *flags, "--json")
    assert done.code == 0, done.err
    _, mine = json.loads(done.out)["results"]
    assert (mine["replies"], mine["changed_replies"]) == (1, 0)


def test_generate_takes_a_drafter(mistral):
    model, tokenizer = pl.load(mistral)
    expected, instance = pl.generate(model, tokenizer, "Hi", max_tokens=5), SimilarStates()
    for drafter in ("lookup", SimilarStates, instance):
        assert pl.generate(model, tokenizer, "Hi", max_tokens=5, drafter=drafter) == expected
    assert len(instance.hidden_states) > 5
    with pytest.raises(pl.InputError, match="no drafter"):
        pl.generate(model, tokenizer, "Hi", drafter="lokup")


@pytest.mark.slow
def test_medusa_trains_once_and_keeps_the_reply(mistral, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(medusa, "user_cache_path", lambda _: tmp_path)
    sizes = ["--max-tokens", "6", "--train-tokens", "60"]
    monkeypatch.setattr(sys, "argv", ["medusa.py", "Hi", "--model", str(mistral), *sizes])
    medusa.main()
    first = capsys.readouterr()
    losses = [float(line.split()[-1]) for line in first.err.splitlines() if "Epoch" in line]
    assert losses[-1] < losses[0] and first.out.count("unchanged") == 4
    medusa.main()
    assert capsys.readouterr() == (first.out, "")
