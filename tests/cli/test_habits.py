"""Common command-line habits, and the flags that each mode accepts."""

import json
import subprocess
import sys
from itertools import count

import pytest

from folders import ROOT
from prompt_lookup.cli import flags


@pytest.mark.parametrize(
    "arguments, name, value",
    [
        (["Hello there"], "prompt", "Hello there"),
        (["-m", "5", "Hello", "--compare"], "prompt", "Hello"),
        (["-"], "prompt", "-"),
        (["--verbose is what?"], "prompt", "--verbose is what?"),
        (["--", "--verbose"], "prompt", "--verbose"),
        (["--", "--serve"], "prompt", "--serve"),
        (["--", "--help"], "prompt", "--help"),
        (["--prompt", "--verbose"], "prompt", "--verbose"),
        (["-p", "--temp=1 means what?"], "prompt", "--temp=1 means what?"),
        (["-p", "--help"], "prompt", "--help"),
        (["Hi", "--stop", "---"], "stop", ("---",)),
        (["Hi", "--temperature", "1"], "temp", 1.0),
        (["Hi", "--top-k", "-1"], "top_k", 0),
        (["Hi", "-f", "a", "-f", "b"], "file", ("a", "b")),
        (["Hi", "-s", "Be kind."], "system", "Be kind."),
        (["--edit", "a.py", "Rename it."], "prompt", "Rename it."),
    ],
)
def test_a_common_spelling_is_understood(arguments, name, value):
    assert vars(flags.parse(arguments))[name] == value


@pytest.mark.parametrize(
    "arguments, advice",
    [
        (["--promt", "Hi"], "closest one is --prompt"),
        (["Hello", "there"], "put quotes"),
        (["-p", "Hello", "there"], "put quotes"),
        (["-f", "a", __file__], "write --file before it"),
        (["serve"], "write --serve"),
        (["Hi", "--chat-template", "x"], "an mlx-lm flag"),
        (["Hi", "--port", "8080"], "add --serve"),
        (["Hi", "--parallel", "4"], "add --serve or --batch"),
        (["--report", "--temp", "0"], "--report does not use --temp"),
        (["--undo", "--drafter", "auto"], "--undo does not use --drafter"),
        (["--chat", "--serve"], "--serve does not use --chat"),
        (["--serve", "Hi"], "--serve does not use --prompt"),
        (["--batch", "a", "--no-color", "--"], "--batch does not use --no-color"),
        (["--api-key=a b"], "add --serve"),
        (["--promt", "--"], "closest one is --prompt"),
        (["Hi", "--check-timeout", "600", "--edit", "a"], "add --check"),
        (["Hi", "--short-tail"], "add --drafter lookup"),
        (["Hi", "--drafter", "model", "--ngram-max", "2"], "drop --ngram-max"),
        (["Hi", "--raw", "--no-thinking"], "drop --no-thinking"),
    ],
)
def test_a_mistake_is_named_even_if_a_flag_has_its_default(refused, arguments, advice):
    assert advice in refused("main", *arguments)


def test_help_opens_with_examples_and_each_mode_has_its_own(command):
    main, serve = (command("main", *mode, "--help").out for mode in ([], ["--serve"]))
    assert main.index("examples:") < main.index("common flags:") < main.index("--top-p")
    assert "--port" not in main and "--port" in serve and "--compare" not in serve


@pytest.mark.parametrize("selector", ["::b", ":4-5"])
def test_a_part_of_a_file_is_all_that_the_model_sees(ask, tmp_path, selector):
    part = "def b():\n    return 2\n"
    (tmp_path / "a.py").write_text(f"def a():\n    return 1\n\n{part}")
    (tmp_path / "part.py").write_text(part)
    seen = ask("Why?", "-f", f"{tmp_path}/a.py{selector}")["prompt_ids"]
    assert seen == ask("Why?", "-f", tmp_path / "part.py")["prompt_ids"]


def test_a_schema_may_be_given_inline(ask):
    assert json.loads(ask("Hi", "--json-schema", '{"enum": ["yes"]}')["text"]) == "yes"


def test_a_batch_shows_the_time_remaining(command, say, tmp_path, monkeypatch):
    monkeypatch.setattr("prompt_lookup.cli.progress.monotonic", count(step=20).__next__)
    say("Hello")
    (tmp_path / "in").write_text('{"prompt": "a"}\n' * 3)
    lines = command("main", "--batch", tmp_path / "in", "--parallel", 1).err.splitlines()
    assert any("1 of 3" in line and line.endswith(" left") for line in lines)


def test_a_conversion_shows_the_time_remaining(command, mistral, tmp_path, monkeypatch):
    monkeypatch.setattr("prompt_lookup.cli.progress.monotonic", count(step=20).__next__)
    assert " left\n" in command("convert", "--hf-path", mistral, "--mlx-path", tmp_path / "m").err


@pytest.mark.slow
def test_a_prompt_imports_no_other_mode(mistral):
    code = "import main, sys; main.main(); print(*sys.modules)"
    command = [sys.executable, "-c", code, "Hi", "--model", mistral, "-m", "1"]
    modules = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.split()
    folders = {name.split(".")[1] for name in modules if name.startswith("prompt_lookup.")}
    assert "engine" in folders and not folders & {"editing", "batch", "server"}
