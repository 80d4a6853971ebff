"""--prompt-cache: a later process reads less of its prompt, and gives the same reply."""

import shutil
from functools import cache

import mlx.core as mx
import numpy as np
import pytest

from fakes import BACKENDS, engine_for, run_alone
from folders import V2, edit_weights
from prompt_lookup import Tokenizer, load
from prompt_lookup.engine.prompt_store import BLOCK, PromptStore
from prompt_lookup.engine.request import Request
from servers import serving

TEXT = np.random.default_rng(0).integers(5, 3000, 5 * BLOCK + 9).tolist()


mistral_s_tokenizer = cache(lambda: Tokenizer(V2))


def run(model, folder, prompt, limit=10**9):
    """Run as a new process would. Return the number of tokens that were fed, and the logits."""
    store = PromptStore(folder, limit, model)
    engine = engine_for(model, mistral_s_tokenizer(), disk=store)
    reply, pieces = run_alone(engine, Request(prompt, 3))
    logits = [piece.step.logits for piece in pieces if piece.step]
    store.close()
    return len(prompt) - reply.cached_tokens, np.concatenate(logits)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_longest_stored_prefix_is_not_read_again(tmp_path, mistral, backend, dtype):
    model, _ = load(mistral, dtype, backend == "pure-mlx")
    run(model, tmp_path / "kept", TEXT)
    for prompt, unread in [(TEXT[:-3] + [7], 7), (TEXT[: 2 * BLOCK], BLOCK), (TEXT[1:100], 99)]:
        (read, logits), (_, fresh) = (
            run(model, tmp_path / "kept", prompt),
            run(model, tmp_path / "none", prompt, 0),
        )
        assert read == unread
        np.testing.assert_allclose(logits, fresh, rtol=0, atol=0 if backend == "kernels" else 0.2)
    assert {
        path.stat().st_mode & 0o077 for path in [*tmp_path.glob("kept/*"), tmp_path / "kept"]
    } == {0}


@pytest.mark.slow
def test_files_of_other_weights_or_another_dtype_are_not_used(tmp_path, mistral, copy):
    run(load(copy)[0], folder := tmp_path / "kept", TEXT)
    assert run(load(mistral)[0], folder, TEXT)[0] == 9
    edit_weights(copy, lambda w: w | {"model.norm.weight": mx.ones(64)})
    for model in (load(copy)[0], load(mistral, "float16")[0]):
        assert run(model, folder, TEXT)[0] == len(TEXT)


@pytest.mark.parametrize("harm", ["cut", "changed", "swapped"])
def test_a_damaged_file_is_passed_over_and_made_again(tmp_path, mistral, harm):
    model, _ = load(mistral)
    _, good = run(model, tmp_path, TEXT)
    first, second, *_ = sorted(tmp_path.iterdir(), key=lambda path: -path.stat().st_mtime_ns)
    data = second.read_bytes()
    second.write_bytes(data[:-9] if harm == "cut" else data[:999] + bytes(9) + data[1008:])
    if harm == "swapped":
        shutil.copy(first, second)
    read, logits = run(model, tmp_path, TEXT)
    np.testing.assert_allclose(logits, good, atol=1e-4)
    assert (read, run(model, tmp_path, TEXT)[0]) == (len(TEXT) - BLOCK, 9)


def test_the_least_used_go_first_and_other_files_are_left_alone(tmp_path, mistral):
    (mine := tmp_path / "notes.prompt-cache").write_bytes(bytes(10**6))
    model, limit = load(mistral)[0], 11 * (BLOCK * 2 * 2 * 64 * 4 + 400)
    for first in (1, 2, 1, 3):
        run(model, tmp_path, [first, *TEXT], limit)
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= limit + 10**6
    assert [run(model, tmp_path, [first, *TEXT], 10**9)[0] for first in (1, 2)] == [
        10,
        10 + 4 * BLOCK,
    ]
    assert mine.stat().st_size == 10**6


def test_the_server_and_the_command_line_use_the_folder(tmp_path, mistral, ask):
    model, tokenizer = load(mistral)
    run(model, tmp_path, ask("--prompt", text := "word " * 300)["prompt_ids"])
    assert (
        ask("--prompt", text, "--prompt-cache", tmp_path)["text"] == ask("--prompt", text)["text"]
    )
    with serving(model, tokenizer, prompts=PromptStore(tmp_path, 10**9, model)) as client:
        said = [{"role": "user", "content": text}]
        usage = client.chat.completions.create(model="", messages=said, max_tokens=1).usage
    assert usage.prompt_tokens_details.cached_tokens == 4 * BLOCK


def test_context_lowers_the_limit(ask):
    reply = ask("--prompt", "Hello", "--context", 7)
    assert (len(reply["prompt_ids"] + reply["tokens"]), reply["finish_reason"]) == (7, "length")
