"""Only the mlx-lm model families that are tested here run with our cache hooks.

Any other family keeps mlx-lm's own cache.
"""

import io
import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import mlx.core as mx
import pytest
from mlx_lm.models import gated_delta, ssm

from fakes import Guessing, Watched, engine_for, finish, generate
from families import (
    FAMILIES,
    MORE_FAMILIES,
    WINDOW,
    its_own_tokens,
    new_model,
    random_model,
    wrapped,
)
from prompt_lookup import Draft
from prompt_lookup.engine.request import Request
from prompt_lookup.runners.mlx_lm.known import TESTED

KNOWN = [name for name in FAMILIES | MORE_FAMILIES if name != "gpt2"]
PROMPT = [5, 9, 2, 7, 7, 1, 30, 4, 11, 8, 3]


@pytest.fixture
def as_on_metal(monkeypatch):
    """Make the two mlx-lm modules that branch on Metal take that branch, with MLX stand-ins."""

    class WithMetal:
        metal = SimpleNamespace(is_available=lambda: True)
        gpu = mx.default_device()

        def __getattr__(self, name):
            return getattr(mx, name)

    def ssm_kernel(*arguments):
        calls.append(arguments[0].shape[1])
        return ssm.ssm_attn(*arguments)

    def delta_kernel(*arguments):
        calls.append(arguments[0].shape[1])
        return gated_delta.gated_delta_ops(*arguments)

    calls = []
    for module in (gated_delta, ssm):
        monkeypatch.setattr(module, "mx", WithMetal())
    monkeypatch.setattr(ssm, "ssm_update_kernel", ssm_kernel)
    monkeypatch.setattr(gated_delta, "gated_delta_kernel", delta_kernel)
    return calls


def test_every_file_that_we_hook_has_a_model_here():
    modules = (module for name in KNOWN for module in random_model(name)[0].modules())
    assert {type(module).__module__.rpartition(".")[2] for module in modules} >= TESTED


@pytest.mark.slow
@pytest.mark.parametrize("family", KNOWN)
def test_a_known_family_is_right_past_its_window_on_another_thread(family, tokenizer, as_on_metal):
    """Explore partly wrong drafts for two batched replies that outgrow the sliding window."""
    model, rng = random_model(family)[0], random.Random(0)
    ours = Watched(wrapped(model))
    is_recurrent = ours.target.is_recurrent
    chains_only = family == "mistral3"  # it scales its queries by their position
    assert ours.takes_drafts and ours.shares_passes != chains_only
    assert ours.takes_trees != (is_recurrent or chains_only)
    texts = [p + its_own_tokens(model, p, 2 * WINDOW) for p in (PROMPT, PROMPT[:2:-1])]

    def guess(seen):
        a, b = (next(x for x in texts if x[: len(seen)] == seen) + [0])[len(seen) :][:2]
        b = rng.choice([b, (b + 1) % 64])
        return Draft([(a + 1) % 64, a, b], [0, 0, 2]) if ours.takes_trees else [a, b, 0]

    def run():
        engine = engine_for(ours, tokenizer, lambda: Guessing(guess))
        replies = [engine.submit(Request(x[: -2 * WINDOW], 2 * WINDOW)) for x in texts]
        finish(engine)
        return [reply.prompt_ids + reply.tokens for reply in replies]

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(run).result() == texts
    assert bool(as_on_metal) == (is_recurrent and not family.startswith("lfm2"))


def sparse_model():
    index = {"index_head_dim": 16, "index_n_heads": 2, "index_topk": 8}
    return new_model("deepseek_v32", **MORE_FAMILIES["glm4_moe_lite"], **index)[0]


def test_an_unknown_family_gets_chains_on_its_own_cache_whose_graph_stays_bounded(caplog):
    model = sparse_model()
    ours, text = Watched(wrapped(model)), PROMPT + its_own_tokens(model, PROMPT, 24)
    assert [name for name, has in ours.features.items() if has] == ["drafts"]
    assert len(caplog.records) == 1 and "deepseek_v32" in caplog.text
    drafter = Guessing(lambda seen: [*text[len(seen) :][:2], 0])
    assert PROMPT + generate(ours, PROMPT, 24, drafter) == text and len(ours.rows) <= 10

    cache, sizes = ours.make_cache(), []
    for token in text:
        mx.eval(ours([token, 0], cache))
        cache.keep([0])
        mx.export_to_dot(graph := io.StringIO(), *cache.export(0, cache.offset))
        sizes.append(graph.getvalue().count("->"))
    assert sizes[-1] <= sizes[12]


@pytest.mark.parametrize(
    "family, changes",
    [
        ("cohere2", {"sliding_window": WINDOW, "sliding_window_pattern": 2}),
        (
            "mamba",
            {"state_size": 4, "conv_kernel": 4, "use_bias": False, "use_conv_bias": True}
            | {"time_step_rank": 4},
        ),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
    ],
)
def test_what_cannot_be_trimmed_or_fed_ahead_is_decoded_plainly(family, changes, caplog):
    model = new_model(family, **changes)[0]
    ours = wrapped(model)
    assert not any(ours.features.values()) and len(caplog.records) == 1
    assert generate(ours, PROMPT, 12, Guessing(lambda _: [0])) == its_own_tokens(model, PROMPT, 12)
