"""Properties of the code that a Mac runs. These tests also pass on MLX's CPU back end."""

import io
import re
from collections import Counter
from contextlib import suppress

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model

from benchmarks.random_mistral import NARROW, write_mistral
from fakes import BACKENDS, Guessing, generate, tiny
from prompt_lookup import Draft, InputError, PromptLookupDecoder, Sampler, load

# These only describe an array anew, and start no kernel.
VIEWS = {
    "Reshape",
    "Transpose",
    "ExpandDims",
    "Squeeze",
    "Slice",
    "Broadcast",
    "Flatten",
    "Unflatten",
}


@pytest.fixture
def failing(tmp_path):
    """A function that gives a model a weight that cannot be read."""
    stream = mx.new_stream(mx.cpu)

    def spoil(model):
        mx.save_safetensors(str(path := tmp_path / "w.safetensors"), {"w": model.lm_head.weight})
        model.lm_head.weight = mx.load(str(path), stream=stream)["w"]
        path.write_bytes(b"")
        return model

    yield spoil
    # A stream keeps its error until it is synchronized. The error can also reach the default
    # stream, which waited for the read.
    with suppress(RuntimeError):
        mx.synchronize(stream)
    with suppress(RuntimeError):
        mx.synchronize()


@pytest.mark.parametrize("sampler", [Sampler(), Sampler(temp=1.0)])
def test_an_error_in_evaluation_is_raised(failing, sampler):
    with pytest.raises(RuntimeError):
        generate(failing(tiny()), [1, 2], 5, sampler=sampler)


def test_an_error_in_evaluation_is_one_line(failing, refused, monkeypatch, mistral):
    model, tokenizer = load(mistral, pure_mlx=True)
    monkeypatch.setattr(
        "prompt_lookup.runners.load.load", lambda *_: (failing(model.target), tokenizer)
    )
    assert "failed to run" in refused("main", "--prompt", "Hi")


@pytest.mark.slow
def test_memory_grows_only_by_the_cache():
    def beyond_the_cache(length):
        model, most = tiny(sizes=(8, 8, 1, 1, 128), context=10**5), 0
        model.prefill_step, decoder = 64, PromptLookupDecoder(model)
        mx.eval(model.parameters())
        mx.clear_cache()
        before = mx.get_active_memory()

        def watch(*_):
            nonlocal most
            held = mx.get_active_memory() + mx.get_cache_memory() - before
            most = max(most, held - decoder.last_cache.last.cache.nbytes)

        list(decoder.steps([1] * length, 2, watch))
        return most

    limit = mx.set_cache_limit(2**34)  # as on Metal
    try:
        assert beyond_the_cache(2048) < 5 * beyond_the_cache(512)  # its square would give 16
    finally:
        mx.set_cache_limit(limit)


@pytest.mark.slow
def test_a_plain_pass_has_no_more_computing_primitives_than_mlx_lm_s(
    tmp_path, monkeypatch, request
):
    mx.enable_compile()
    request.addfinalizer(mx.disable_compile)

    def primitives(logits):
        mx.export_to_dot(graph := io.StringIO(), logits.argmax(axis=-1))
        names = re.findall(r'label ="(\w+)"', graph.getvalue())
        return Counter(name for name in names if name not in VIEWS)

    write_mistral(tmp_path, NARROW)
    ours, theirs = load(tmp_path, pure_mlx=True)[0], load_model(tmp_path)[0]
    monkeypatch.setattr(mx, "async_eval", lambda _: None)  # it would cut off part of the graph
    our_cache, their_cache = ours.make_cache(), make_prompt_cache(theirs)
    mx.eval(ours([1, 2], our_cache), theirs(mx.array([[1, 2]]), their_cache))
    our_cache.keep([0, 1])
    our_count = primitives(ours([3], our_cache, np.array([2]), np.ones((1, 1), bool)))
    their_count = primitives(theirs(mx.array([[3]]), their_cache))
    assert our_count["QuantizedMatmul"] == their_count["QuantizedMatmul"] == 32 * 7 + 1
    assert our_count.total() <= their_count.total(), our_count - their_count


def overflowing(backend):
    """In float16, the token 23 makes keys and values that are not finite."""
    model = tiny(dtype=mx.float16)
    model.embed_tokens.weight[23] = mx.inf
    model.lm_head.weight[23] = 0
    if backend == "kernels":
        from prompt_lookup.runners.cpu.leaves import accelerate

        accelerate(model)
    return model


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_rejected_guess_that_overflows_does_not_change_the_reply(backend):
    plain = generate(model := overflowing(backend), [1, 2], 20)

    def guess(seen):
        return Draft([23, *plain[len(seen) - 2 :][:1], 23], [0, 0, 2])

    assert generate(model, [1, 2], 20, Guessing(guess)) == plain


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_token_comes_from_logits_that_are_not_finite(backend):
    with pytest.raises(InputError, match="not finite"):
        generate(overflowing(backend), [1, 23], 5)
