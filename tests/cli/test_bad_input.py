"""Each mistake gets one line that names its cause."""

import pickle
import sys
from pathlib import Path

import mlx.core as mx
import pytest

import prompt_lookup
from folders import edit_json, edit_weights
from prompt_lookup import Tokenizer

Q = "model.layers.1.self_attn.q_proj.weight"


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--max-tokens -1", "--max-tokens"),
        ("--max-tokens 0", "--max-tokens"),
        ("--n-draft -1", "--n-draft"),
        ("--temp -1", "--temp"),
        ("--temp nan", "--temp"),
        ("--top-p 1.5", "--top-p"),
        ("--top-k x", "--top-k"),
        ("--min-p 2", "--min-p"),
        ("--seed 1.5", "--seed"),
        ("--repetition-penalty 0", "--repetition-penalty"),
        ("--ngram-min 3 --ngram-max 2", "--ngram-min"),
        ("--drafter nothing", "unknown drafter"),
        ("--drafter absent.py:Mine", "absent.py"),
        ("--raw --chat", "--raw"),
        ("--draft-model x --drafter ngram", "--draft-model"),
        ("--drafter model", "--draft-model"),
        ("--write", "--edit"),
        ("--edit absent.txt", "absent.txt"),
        ("--edit . ", "regular file"),
        ("--edit a --chat", "--chat"),
        ("--port 0", "--serve"),
        ("--serve", "--prompt"),
        ("--file - --draft-from -", "once"),
        ("--json-schema absent.json", "absent.json"),
        ("--file absent.txt", "absent.txt"),
        ("--draft-from .", "directory"),
        ("--prompt=", "empty"),
        ("--prompt=\udcff", "UTF-8"),
    ],
)
def test_flags_are_checked_before_the_model(refused, flags, cause):
    assert cause in refused("main", "--model", "./absent", "--prompt", "Hi", *flags.split())


@pytest.mark.parametrize("flag", ["--file", "--draft-from"])
@pytest.mark.parametrize(
    "content, cause",
    [(b"a\0b", "binary"), ("café".encode("cp1252"), "UTF-8"), ("a".encode("utf-16"), "UTF-8")],
)
def test_a_file_must_be_text(tmp_path, refused, flag, content, cause):
    (tmp_path / "f").write_bytes(content)
    assert cause in refused("main", "--model", "./absent", "--prompt", "Hi", flag, tmp_path / "f")


@pytest.mark.parametrize("flag", ["--file", "--draft-from"])
def test_a_huge_file_is_refused_by_the_stated_limit(tmp_path, refused, flag):
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(10**9)
    assert "limit of 4 MB" in refused("main", "--prompt", "Hi", flag, tmp_path / "huge")


def test_a_prompt_must_fit_the_context(refused, mistral):
    assert "2,048" in refused("main", "--model", mistral, "--prompt", "word " * 3000)


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def weights(change):
    return lambda folder: edit_weights(folder, change)


def truncate(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


def pickle_only(folder):
    class Trap:
        def __reduce__(self):
            return Path.touch, (folder / "unpickled",)

    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Trap()))


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage, cause",
    [
        (config(model_type="nonesuch"), "architecture 'nonesuch'"),
        (config(num_attention_heads="4"), "num_attention_heads"),
        (config(num_attention_heads=0), "num_attention_heads"),
        (config(num_key_value_heads=3), "num_key_value_heads"),
        (config(rms_norm_eps=-1), "rms_norm_eps"),
        (config(sliding_window=0), "sliding_window"),
        (config(max_position_embeddings=True), "max_position_embeddings"),
        (config(tie_word_embeddings="no"), "tie_word_embeddings"),
        (config(rope_parameters={"rope_type": "default", "rope_theta": "big"}), "rope_theta"),
        (config(eos_token_id="two"), "eos_token_id"),
        (config(hidden_act="gelu"), "hidden_act"),
        (config(quantization_config={"quant_method": "gptq"}), "GPTQ"),
        (config(hidden_size=32), "the config says"),
        (config(drop=["vocab_size"]), "vocab_size"),
        (weights(lambda w: w | {Q: w[Q].astype(mx.uint8)}), "FP8"),
        (weights(lambda w: {k: w[k] for k in w if k != Q}), Q),
        (truncate, "truncated"),
        (pickle_only, "pickle"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json"),
        (lambda folder: (folder / "config.json").unlink(), "config.json"),
        (lambda folder: (folder / "tokenizer.model").unlink(), "tokenizer"),
        (lambda folder: (folder / "tokenizer.model").write_text("x"), "tokenizer"),
    ],
)
def test_a_model_that_cannot_run_rightly_is_refused(refused, copy, damage, cause):
    damage(copy)
    assert cause in refused("main", "--model", copy, "--prompt", "Hi")
    assert cause in refused("convert", "--hf-path", copy, "--mlx-path", copy.parent / "out")
    assert list(copy.parent.iterdir()) == [copy] and not (copy / "unpickled").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "flag, ends",
    {
        "--n-draft": (0, 32, 256),
        "--ngram-max": (1, 32),
        "--ngram-max 32 --ngram-min": (1, 32),
        "--temp": (0, 1e-300, 100),
        "--temp 1 --top-p": (0, 1),
        "--temp 1 --min-p": (0, 1),
        "--temp 1 --top-k": (-1, 0, sys.maxsize),
        "--repetition-penalty": (0.01, 100),
        "--stop e --max-tokens": (1, sys.maxsize),
    }.items(),
)
def test_a_number_works_at_both_ends_of_its_range_and_not_beyond(ask, refused, flag, ends):
    for value in ends:
        flags = "--prompt", "a b a b a", "-m", 5, *flag.split(), value
        plain = ask("--seed", 1, *flags, "--drafter", "none")["tokens"]
        for drafter in ("auto", "lookup", "ngram") if flag.startswith("--n") else ["auto"]:
            assert ask("--seed", 1, *flags, "--drafter", drafter)["tokens"] == plain != []
    for value in (ends[0] - 1, ends[-1] * 2):
        assert flag.split()[-1] in refused("main", "--prompt", "a", *flag.split(), value)


def test_a_text_far_past_the_context_is_refused_before_most_of_it_is_encoded(
    tmp_path, refused, mistral, monkeypatch
):
    (tmp_path / "big").write_text("12,345\n" * 500_000)
    lengths, encode = [], Tokenizer.encode
    monkeypatch.setattr(
        Tokenizer, "encode", lambda t, text, **k: lengths.append(len(text)) or encode(t, text, **k)
    )
    assert "2,048" in refused("main", "--model", mistral, "--file", tmp_path / "big")
    assert 0 < sum(lengths) < 100_000


MISTAKES = """
from prompt_lookup import Draft, Drafter
class NoReturn(Drafter):
    def propose(self): pass
class List(Drafter):
    def propose(self): return [1]
class Words(Drafter):
    def propose(self): return Draft(["a"])
class Orphan(Drafter):
    def propose(self): return Draft([5, 6], [0, 2])
class Misspelt(Drafter):
    def propse(self): return Draft([1])
class Needy(Drafter):
    def __init__(self, table): pass
class Raises(Drafter):
    def propose(self): open("absent")
class RaisesAtOnce(Drafter):
    def __init__(self): len(5)
"""


@pytest.mark.parametrize(
    "name, cause",
    [
        ("NoReturn", "returned None"),
        ("List", "returned a list"),
        ("Words", "integers"),
        ("Orphan", "the parent 2"),
        ("Misspelt", "propse"),
        ("Needy", "table"),
        ("Absent", "Absent"),
    ],
)
def test_a_drafter_s_author_is_told_their_mistake(tmp_path, command, mistral, name, cause):
    (path := tmp_path / "mine.py").write_text(MISTAKES)
    result = command("main", "--model", mistral, "--prompt=a", "--drafter", f"{path}:{name}")
    assert result.code == 1 and cause in result.err and result.err.count("\n") == 1


@pytest.mark.parametrize("name, kind", [("Raises", OSError), ("RaisesAtOnce", TypeError)])
def test_an_exception_in_a_drafter_keeps_its_traceback(tmp_path, command, mistral, name, kind):
    (path := tmp_path / "mine.py").write_text(MISTAKES)
    with pytest.raises(kind) as raised:
        command("main", "--model", mistral, "--prompt=a", "--drafter", f"{path}:{name}")
    assert raised.traceback[-1].path == path


@pytest.mark.parametrize(
    "flags, module, extra",
    [("--serve", "uvicorn", "server"), ("--prompt a --json-schema -", "llguidance", "json")],
)
def test_a_missing_extra_is_named(refused, monkeypatch, flags, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    line = refused("main", *flags.split(), stdin=b"{}")
    assert f'"{extra}"' in line and f"pip install {module}" in line


@pytest.mark.parametrize(
    "name, form", [("m.gguf", "GGUF"), ("m.onnx", "ONNX"), ("m.h5", "TensorFlow")]
)
def test_weights_of_another_format_are_refused_by_its_name(copy, tmp_path, refused, name, form):
    (copy / "model.safetensors").rename(copy / name)
    (alone := tmp_path / "alone").mkdir()
    (alone / name).touch()
    for model in (copy, alone, alone / name):
        assert form in refused("main", "--model", model, "--prompt", "a")


@pytest.mark.parametrize(
    "damage, cause",
    [
        (config(rope_parameters={"rope_type": "longrope"}), "RoPE type 'longrope'"),
        (config(rope_scaling={"type": "linear", "factor": 2}), "RoPE type 'linear'"),
        (config(attention_bias=True), "attention_bias"),
    ],
)
def test_a_variant_that_needs_mlx_lm_is_refused_without_it(
    refused, copy, damage, cause, monkeypatch
):
    damage(copy)
    assert cause in refused("convert", "--hf-path", copy, "--mlx-path", copy.parent / "out")
    monkeypatch.setattr("prompt_lookup.runners.load.find_spec", lambda name: None)
    assert cause in refused("main", "--model", copy, "--prompt", "Hi")


def test_mlx_lm_is_told_of_a_rope_that_only_transformers_5_would_read(copy):
    config(rope_parameters={"rope_type": "linear", "factor": 2, "rope_theta": 500.0})(copy)
    rope = prompt_lookup.load(copy)[0].target.inner.layers[0].self_attn.rope
    assert (rope.base, rope.scale) == (500.0, 0.5)
