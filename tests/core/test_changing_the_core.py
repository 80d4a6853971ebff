"""A reader changes main.py, decoder.py or model.py, and the very next run shows it."""

import ast
import json
import subprocess
import sys
from functools import partial

import pytest

from fakes import needs_kernels
from folders import ROOT
from prompt_lookup import Grammar, PromptLookup, PromptLookupDecoder, decoder, load
from prompt_lookup.runners import model_code
from recipes import copy_project, replace_once

PROMPT = "--prompt", "one two one two one two"


def test_the_cpu_kernels_were_tested_against_this_very_model_py():
    assert model_code.digests() == model_code.TESTED, (
        "The code of model.py or rope.py has changed, so the CPU kernels are no longer used. For "
        "an experiment that is right. If the change is to stay, make prompt_lookup/runners/cpu/ "
        f"compute the same, set TESTED = {model_code.digests()} in "
        "prompt_lookup/runners/model_code.py, and see that the tests of the kernels pass."
    )


def test_only_a_change_to_the_code_counts():
    source = (ROOT / "model.py").read_text("utf-8")

    def counts(old, new):
        assert old in source
        return model_code.digest_of(source.replace(old, new)) != model_code.digest_of(source)

    assert not counts("# fuses two kernels into one", "# my note")
    assert not counts("Commit these rows", "Keep those rows")
    assert not counts("        L, H, D = keys.shape\n", "\n        L, H, D = (keys.shape)\n\n")
    assert not counts("\n", "\r\n")
    assert counts("nn.silu", "nn.relu") and counts("D**-0.5", "D**-0.25")
    assert counts("bias=False", "bias=None") and counts("x[-1:]", "x[:-1]")
    assert counts("        self.offset = end", "            self.offset = end")


@needs_kernels
def test_the_kernels_are_used_while_model_py_is_as_it_came(mistral):
    assert load(mistral)[0].traits.back_end == "our CPU kernels"


@pytest.fixture
def changed(tmp_path, mistral):
    """Change a file in a copy of the project, and return a function that runs main.py there."""

    def change(name, *changes):
        copy_project(tmp_path)
        for old, new in changes:
            replace_once(tmp_path / name, old, new)
        # A copy would have to compile its kernels again.
        return run if name == "model.py" else partial(run, "--pure-mlx")

    def run(*flags, stdin=""):
        command = [sys.executable, "main.py", "--model", mistral, "-m", "8", *flags]
        return subprocess.run(command, cwd=tmp_path, input=stdin, capture_output=True, text=True)

    return change


def before(line, word):
    """A change that prints `word` before the line."""
    indent = line[: len(line) - len(line.lstrip())]
    return line, f"{indent}print('{word}', file=__import__('sys').stderr)\n{line}"


@pytest.mark.slow
def test_a_change_to_decoder_py_shows_and_the_run_names_its_drafter(changed):
    run = changed(
        "decoder.py",
        before("            draft = self.draft()", "MY PASS"),
        before("        cache = self.make_cache(", "MY DECODER"),
        ("        for text in (self.text, self.sources):", "        for text in ():"),
    )
    usual = run(*PROMPT, "--json")
    assert usual.stderr.count("MY PASS") == json.loads(usual.stdout)["passes"] > 0
    assert "MY DECODER" in usual.stderr and "with --drafter auto." in usual.stderr
    assert "Drafts: none, with --drafter lookup." in run(*PROMPT, "--drafter", "lookup").stderr


@pytest.mark.parametrize("way", ["prompt", "compare", "chat", "edit", "batch"])
def test_every_way_in_runs_the_one_loop(way, command, mistral, monkeypatch, tmp_path):
    def counted(name, method):
        return lambda *args, **named: calls.append(name) or method(*args, **named)

    calls = []
    monkeypatch.setattr("prompt_lookup.cli.screen.warm_up", lambda *_: None)  # it adds passes
    for kind, name in [(decoder.PromptLookupDecoder, "steps"), (decoder.Generation, "draft")]:
        monkeypatch.setattr(kind, name, counted(name, getattr(kind, name)))
    (tmp_path / "notes.txt").write_text("one two\n")
    flags, n_decoders = {
        "prompt": (PROMPT, 1),
        "compare": ([*PROMPT, "--compare"], 2),
        "chat": (["--chat"], 2),
        "edit": ([*PROMPT, "--edit", tmp_path / "notes.txt"], 1),
        "batch": (["--batch", "-"], 0),
    }[way]
    lines = b'{"prompt": "a"}\n{"prompt": "b"}\n'
    done = command("main", "--model", mistral, "-m", 4, "--n-draft", 0, *flags, stdin=lines)
    assert calls.count("steps") == n_decoders, done.err
    assert calls.count("draft") == 3 * (n_decoders or 2)


@pytest.mark.parametrize("with_schema", [False, True])
def test_the_extensions_call_every_function_of_decoder_py(with_schema, mistral):
    model, tokenizer = load(mistral, pure_mlx=True)
    grammar = Grammar(tokenizer, {"type": "string", "minLength": 99}) if with_schema else None
    called = set()

    def note_call(frame, event, _):
        if frame.f_code.co_filename == decoder.__file__:
            called.add(frame.f_code.co_name)

    profiler = sys.getprofile()
    sys.setprofile(note_call)
    try:
        (drafter := PromptLookup(2, short_tail=True)).add_source(range(32768))
        list(PromptLookupDecoder(model, drafter, grammar=grammar).generate([1, 5], 6))
    finally:
        sys.setprofile(profiler)
    nodes = ast.walk(ast.parse((ROOT / "decoder.py").read_bytes()))
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    assert defined - called == {"logits"}  # a property for drafters to read


def test_only_decoder_py_takes_the_four_steps():
    for path in (ROOT / "prompt_lookup").rglob("*.py"):
        source = path.read_text("utf-8")
        source = source.replace("super().rewind(", "").replace("super().draft()", "")
        if path.resolve() != (ROOT / "decoder.py").resolve():
            assert ".rewind(" not in source and ".draft()" not in source, path


CHANGES = {
    "no causal mask": ('return "causal"', "return None"),
    "gelu and clip": (
        "self.swiglu(self.gate_proj(x), self.up_proj(x))",
        "mx.clip(nn.gelu(self.gate_proj(x)), 0, 0.1) * self.up_proj(x)",
    ),
    "a layer skipped": (
        "            x = layer(x,",
        "            if i == 1:\n                continue\n            x = layer(x,",
    ),
}


@pytest.mark.slow
@needs_kernels
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_model_py_shows_with_one_note(changed, ask, name):
    flags = *PROMPT, "--json", "--logprobs"
    done = changed("model.py", CHANGES[name])(*flags)
    assert done.returncode == 0 and done.stderr.count("You have changed model.py") == 1, done.stderr
    theirs, usual = json.loads(done.stdout)["logprobs"][0], ask(*flags)["logprobs"][0]
    assert abs(theirs["logprob"] - usual["logprob"]) > 1e-3


def test_an_error_in_a_changed_cache_has_its_traceback(changed):
    line = "        start = self.offset\n        end = start + len(rows)"
    done = changed("model.py", (line, f"        raise KeyError('MINE')\n{line}"))(*PROMPT)
    assert done.returncode == 1 and "in keep" in done.stderr and "MINE" in done.stderr


@pytest.mark.slow
def test_a_changed_model_serves_a_batch_and_never_gets_the_original_s_prompt_cache(
    changed, ask, tmp_path
):
    flags = "--prompt-cache", tmp_path / "kept", "--pure-mlx"
    ask("--prompt", text := "word " * 300, *flags)
    run = changed("model.py", CHANGES["a layer skipped"])
    lines = "".join(json.dumps({"prompt": text + end}) + "\n" for end in "ab")
    done = run("--batch", "-", *flags, stdin=lines)
    first, second = map(json.loads, done.stdout.splitlines())
    assert first["cached_tokens"] == 0 and second["cached_tokens"] >= 300
    assert "--prompt-cache has no effect" in done.stderr
