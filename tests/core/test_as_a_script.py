"""The top-level files behave like any script that a student copies, edits and debugs."""

import compileall
import json
import subprocess
import sys

import pytest

from folders import ROOT
from prompt_lookup import decoder
from recipes import copy_project, replace_once

FLAGS = "--prompt", "one two one two", "-m", "4", "--pure-mlx", "--drafter", "lookup"


def python(*arguments, cwd, stdin=""):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, input=stdin, capture_output=True, text=True)


@pytest.mark.slow
def test_edits_show_in_a_copy_that_followed_the_links(tmp_path, mistral):
    copy_project(tmp_path, symlinks=False)
    for name in ("main", "decoder", "model"):
        with open(tmp_path / f"{name}.py", "a") as file:
            file.write(f"print('edited {name}')\n")
    done = python("-m", "prompt_lookup", "--model", mistral, *FLAGS, cwd=tmp_path)
    assert done.returncode == 0 and done.stdout.count("edited ") == 3


def test_a_copy_of_the_package_alone_ignores_a_program_s_files_of_the_same_names(tmp_path):
    copy_project(tmp_path, symlinks=False)
    for name in ("decoder", "model", "chat"):
        (tmp_path / f"{name}.py").write_text("IS_MINE = True")
    code = "import decoder, prompt_lookup as pl, model; print(pl.Draft().tokens, model.IS_MINE)"
    assert python("-c", code, cwd=tmp_path).stdout == "[] True\n"


@pytest.mark.parametrize("first", ["decoder, model", "prompt_lookup.decoder, prompt_lookup.model"])
def test_a_file_is_loaded_once_under_both_of_its_names(first):
    code = (
        f"import {first}; import decoder, model, prompt_lookup as pl, prompt_lookup.model\n"
        "assert decoder.Draft is pl.Draft and model is pl.model\n"
        "assert issubclass(pl.PromptLookupDecoder, decoder.PromptLookupDecoder)"
    )
    done = python("-c", code, cwd=ROOT)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_a_breakpoint_in_decoder_py_fires(mistral):
    line = decoder.Generation.rewind.__code__.co_firstlineno + 2
    session = f"break decoder.py:{line}\ncontinue\np 'rows', step.rows\nquit\n"
    done = python("-m", "pdb", "main.py", "--model", mistral, *FLAGS, cwd=ROOT, stdin=session)
    assert "('rows', [0" in done.stdout


MISTAKES = {
    "RuntimeError": "raise RuntimeError('out of memory for my idea')",
    "OSError": "raise OSError('mine')",
    "FileNotFoundError": "__import__('pathlib').Path('absent').read_text()",
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, line, kind, mode",
    [
        ("decoder.py", "        self.cache.keep(step.rows)", "RuntimeError", FLAGS),
        ("decoder.py", "        self.cache.keep(step.rows)", "FileNotFoundError", FLAGS),
        ("model.py", "        windows = self.args.windows", "RuntimeError", FLAGS),
        ("main.py", "    results.print_results(", "OSError", FLAGS),
        ("decoder.py", "        self.cache.keep(step.rows)", "OSError", ("--batch", "-", *FLAGS)),
    ],
)
def test_a_reader_s_own_error_keeps_its_traceback(tmp_path, mistral, name, line, kind, mode):
    copy_project(tmp_path)
    indent = line.removesuffix(line.lstrip())
    replace_once(tmp_path / name, line, f"{indent}{MISTAKES[kind]}\n{line}")
    done = python("main.py", "--model", mistral, *mode, cwd=tmp_path, stdin='{"prompt": "a"}')
    assert done.returncode == 1 and "--model" not in done.stderr
    assert f'{name}", line' in done.stderr and f"\n{kind}: " in done.stderr


def test_test_decoder_py_runs_its_tests_as_a_script(tmp_path):
    done = python(ROOT / "test_decoder.py", "-k", "rewind", cwd=tmp_path)
    assert done.returncode == 0 and "1 passed" in done.stdout


@pytest.mark.slow
def test_the_package_runs_from_compiled_files_alone(tmp_path, mistral, ask):
    copy_project(tmp_path, symlinks=False)
    compileall.compile_dir(tmp_path / "prompt_lookup", quiet=1, legacy=True)
    for source in tmp_path.rglob("*.py"):
        source.unlink()
    flags = "--model", mistral, "--prompt", "Hi", "-m", 12, "--json", "--no-prior"
    done = python("-m", "prompt_lookup", *flags, cwd=tmp_path)
    assert json.loads(done.stdout)["tokens"] == ask("--prompt", "Hi")["tokens"]
    assert "You have changed" not in done.stderr
