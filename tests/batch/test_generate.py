"""`generate` and `generate_many`, with a model that is already loaded."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import mlx_lm
import pytest

import prompt_lookup as pl
from families import KINDS, write_folder
from prompt_lookup import compat
from prompt_lookup.core.runner import Runner
from servers import HELLO


@pytest.fixture
def rows(monkeypatch):
    """The number of rows that each pass of a prompt was fed."""
    fed, call = [], Runner.__call__

    def counted(self, tokens, *more, **named):
        fed.extend([len(tokens)] * named.get("last_only", False))
        return call(self, tokens, *more, **named)

    monkeypatch.setattr(Runner, "__call__", counted)
    return fed


def test_a_loop_reads_a_shared_prefix_once_and_gets_a_fresh_run_s_text(mistral, rows):
    model, tokenizer = pl.load(mistral)
    prompts = [f"{'word ' * 100}{question}" for question in ("Why?", "How?")]
    answers = [pl.generate(model, tokenizer, prompt, max_tokens=5) for prompt in prompts]
    assert rows[0] > 100 and sum(rows[1:]) < 10
    messages = [{"role": "user", "content": prompts[1]}]
    assert answers[1] == pl.generate(mistral, messages, max_tokens=5)
    assert answers[0] == pl.generate(model=mistral, prompt=prompts[0], max_tokens=5)
    with pytest.raises(pl.ContextFullError):
        pl.generate(model, tokenizer, "word " * 5000)

    weights = weakref.ref(model.target)
    del model
    gc.collect()
    assert weights() is None


@pytest.mark.slow
def test_a_model_that_its_owner_may_train_reuses_nothing(mistral, rows):
    pair = pl.from_mlx_lm(*mlx_lm.load(str(mistral)))
    rows.clear()
    assert len({pl.generate(*pair, HELLO, max_tokens=2) for _ in range(2)}) == 1
    assert len(rows) == 2 and rows[0] == rows[1]


@pytest.mark.slow
def test_a_wrong_mix_is_told_what_to_call(mistral):
    (model, tokenizer), (their_model, their_tokenizer) = pl.load(mistral), mlx_lm.load(str(mistral))
    decoder = pl.PromptLookupDecoder(model)
    calls = {
        "generate.model, tokenizer, prompt": [
            lambda: pl.generate(model, "Hi"),
            lambda: pl.generate(mistral, tokenizer, "Hi"),
        ],
        "from_mlx_lm": [
            lambda: pl.generate(their_model, their_tokenizer, "Hi"),
            lambda: pl.generate(model, their_tokenizer, prompt="Hi"),
            lambda: list(pl.generate_many(their_model, tokenizer, ["Hi"])),
            lambda: list(pl.PromptLookupDecoder(their_model).generate([1])),
            lambda: list(pl.stream_text(decoder, their_tokenizer, [1])),
            lambda: pl.load_prior(their_tokenizer),
            lambda: pl.Grammar(their_tokenizer, {}),
        ],
        "prompt_lookup.generate": [
            lambda: compat.generate(model, tokenizer, "Hi"),
            lambda: compat.generate(their_model, tokenizer, "Hi"),
            lambda: pl.from_mlx_lm(model, tokenizer),
        ],
        "PromptLookupDecoder": [lambda: pl.generate(model, tokenizer, [1, 2])],
    }
    for remedy, wrong in calls.items():
        for call in wrong:
            with pytest.raises(pl.InputError, match=remedy):
                call()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ours", *KINDS])
def test_threads_may_share_a_model_and_dropping_it_frees_it(kind, mistral, tmp_path):
    folder = mistral if kind == "ours" else write_folder(tmp_path, KINDS[kind])
    pair = list(pl.load(folder, pure_mlx=True))

    def ask(_=None):
        return pl.generate(*pair, "one two " * 30, max_tokens=4)

    right = ask()
    for n_threads in (1, 1, 3):
        with ThreadPoolExecutor(n_threads) as pool:
            assert set(pool.map(ask, range(n_threads))) == {right}
    assert ask() == right
    model = weakref.ref(pair.pop(0))
    gc.collect()
    assert model() is None
