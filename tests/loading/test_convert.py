"""convert.py never loses a file. test_model.py checks that its output is correct."""

import json
import os
import shutil
import signal
import subprocess
import sys

import mlx.core as mx
import pytest

import convert
from fakes import generate
from folders import ROOT
from prompt_lookup import load


def test_a_folder_with_content_is_replaced_only_with_force(tmp_path, command, refused, mistral):
    mine = "notes.txt", "model-lora.safetensors", "tokenizer.model.bak", "weights-old.safetensors"
    for name in mine:
        (tmp_path / name).write_text("mine")
    (tmp_path / "model-00001-of-00002.safetensors").write_text("stale")
    arguments = "convert", "--hf-path", mistral, "--mlx-path", tmp_path
    assert "--force" in refused(*arguments)
    assert len(list(tmp_path.iterdir())) == 5
    assert command(*arguments, "--force").code == 0
    assert all((tmp_path / name).read_text() == "mine" for name in mine)
    assert not (tmp_path / "model-00001-of-00002.safetensors").exists()
    assert generate(load(tmp_path)[0], [1], 5) == generate(load(mistral)[0], [1], 5)


@pytest.mark.parametrize("exists", [False, True])
def test_an_interrupted_run_changes_nothing(tmp_path, command, monkeypatch, mistral, exists):
    arguments = "convert", "--hf-path", mistral, "--mlx-path", tmp_path / "out", "--force"
    if exists:
        command(*arguments, "-q")

    def snapshot():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def interrupt(*_):
        raise KeyboardInterrupt

    before = snapshot()
    monkeypatch.setattr(convert.shutil, "copyfile", interrupt)  # after the weights are written
    assert command(*arguments).code == 130
    assert snapshot() == before


def files(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def swap(tmp_path, command, mistral):
    """Arguments that replace a quantized model, and the folder's files before and after that."""
    arguments = "--hf-path", mistral, "--force", "--mlx-path"
    command("convert", *arguments, tmp_path / "new")
    command("convert", *arguments, tmp_path / "out", "-q")
    return [*arguments, tmp_path / "out"], files(tmp_path / "out"), files(tmp_path / "new")


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["error", signal.SIGINT, signal.SIGTERM])
@pytest.mark.usefixtures("signals")
def test_trouble_at_any_move_leaves_a_whole_model(tmp_path, command, monkeypatch, swap, trouble):
    (arguments, old, new), replace = swap, os.replace
    shutil.copytree(tmp_path / "out", tmp_path / "old")
    for move in range(len(old) + len(new) + 1):
        moves = iter(range(100))

        def troubled(*paths, moves=moves, move=move):
            if next(moves) == move:
                if trouble == "error":
                    raise OSError(28, "No space left on device")
                signal.raise_signal(trouble)
            replace(*paths)

        monkeypatch.setattr(os, "replace", troubled)
        assert command("convert", *arguments).code
        assert files(tmp_path / "out") == (old if trouble == "error" else new)
        shutil.copytree(tmp_path / "old", tmp_path / "out", dirs_exist_ok=True)


@pytest.mark.slow
@pytest.mark.parametrize("move", [0, 3, 8])
def test_the_next_run_recovers_from_a_kill(tmp_path, swap, move):
    arguments, old, _ = swap
    code = f"""
import os, convert
moves, replace = iter(range(100)), os.replace
os.replace = lambda *paths: os._exit(9) if next(moves) == {move} else replace(*paths)
convert.main()"""
    assert subprocess.run([sys.executable, "-c", code, *arguments], cwd=ROOT).returncode == 9
    assert files(tmp_path / "out") != old
    load(tmp_path / "out")
    assert files(tmp_path / "out") == old


def test_large_models_are_sharded_and_dtype_is_applied(tmp_path, command, monkeypatch, mistral):
    monkeypatch.setattr(convert, "_SHARD_BYTES", 4_200_000)
    command("convert", "--hf-path", mistral, "--mlx-path", tmp_path, "--dtype", "float16")
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(index.values())) == 3
    assert all(mx.load(str(tmp_path / f))[name].dtype == mx.float16 for name, f in index.items())
    assert len(generate(load(tmp_path)[0], [1], 5)) == 5


def test_mistakes_are_refused(tmp_path, command, refused, mistral):
    source = "convert", "--hf-path", mistral
    assert "source" in refused(*source, "--mlx-path", mistral, "--force")
    assert "need -q" in refused(*source, "--q-bits", 8)
    assert "--q-bits" in refused(*source, "-q", "--q-bits", 7)
    command(*source, "--mlx-path", tmp_path / "q", "-q")
    again = "convert", "--hf-path", tmp_path / "q", "--mlx-path", tmp_path / "qq", "-q"
    assert "already" in refused(*again)
    assert [path.name for path in tmp_path.iterdir()] == ["q"]


@pytest.mark.parametrize("alike", [False, True])
def test_the_head_keeps_8_bits_only_if_4_would_blur_its_markers(alike, mistral, tmp_path):
    import mlx.core as mx

    from dialects import DIALECTS, tokenizer_for
    from prompt_lookup.loading.checkpoint import read_model
    from prompt_lookup.loading.quantizing import quantize

    tokenizer = tokenizer_for(DIALECTS["smollm3"], tmp_path)
    model, (a, b) = (
        read_model(mistral)[0],
        map(tokenizer.vocabulary.get, ("<think>", "<tool_call>")),
    )
    if alike:
        model.lm_head.weight[a] = model.lm_head.weight[b] * mx.array(1.01)
    config = quantize(model, tokenizer, 4, 32)
    assert (model.lm_head.bits, model.embed_tokens.bits) == (8 if alike else 4, 4)
    assert config.get("lm_head", config)["bits"] == model.lm_head.bits
