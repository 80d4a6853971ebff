"""Each recipe of docs/change-it.md applies to a copy of the project, and does what it says."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from recipes import RECIPES, ROOT, apply, command_of, copy_project, replace_once


@pytest.fixture
def follow(tmp_path, mistral):
    """Apply a recipe, with the tiny Mistral as the default model. Gives a function that runs it."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    def follow(name):
        def run(flags=""):
            command = command_of(RECIPES[name])
            if "main.py" in command:  # a copy would have to compile its kernels again
                command += f" --pure-mlx -m 16 {flags}"
            options = {"env": os.environ | {"PATH": path}, "stdin": subprocess.DEVNULL}
            return subprocess.run(
                command, shell=True, cwd=tmp_path, capture_output=True, text=True, **options
            )

        copy_project(tmp_path)
        (tmp_path / "mlx_model").symlink_to(mistral)
        apply(RECIPES[name], tmp_path)
        return run

    return follow


def test_every_recipe_has_a_test():
    source = Path(__file__).read_text("utf-8")
    assert len(RECIPES) > 5 and all(f'"{name}"' in source for name in RECIPES)


@pytest.mark.slow
def test_each_pass_is_printed(follow):
    done = follow("Print every pass")()
    counts = [int(kept) for kept in re.findall(r"\[(\d) of \d\]", done.stdout)]
    assert done.returncode == 0 and 1 + len(counts) + sum(counts) == 16


@pytest.mark.slow
def test_the_changed_rule_guesses_less_and_changes_no_token(follow):
    done = follow("Change the lookup rule")("--explain --logit-bias 1040=100")  # always " the"
    first = re.search(r"a match of length 1,.*\n.*\n  accepted \d+ of (\d+)", done.stderr)
    assert first[1] == "3" and "The tokens are the same" in done.stderr


@pytest.mark.slow
def test_a_broken_rewind_fails_its_own_test_first(follow):
    failed = re.findall(r"^FAILED \S+::(\w+)", follow("Break the rewind")().stdout, re.M)
    assert "rewind" in failed[0] and not re.search("verify|accept", " ".join(failed))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Change the activation", "Skip a layer"])
def test_a_change_to_the_model_changes_the_reply(follow, ask, name):
    usual = ask("--raw", "--prompt", "The capital of France is", "-m", 16)
    changed = json.loads(follow(name)("--json").stdout)
    assert changed["prompt_ids"] == usual["prompt_ids"] and changed["tokens"] != usual["tokens"]


@pytest.mark.slow
def test_a_new_flag_reaches_the_decoder(follow):
    run = follow("Add a flag")
    done = run("--compare")
    assert done.returncode == 0 and done.stdout.startswith("|") and done.stdout.count("|") > 2
    assert "--separator TEXT" in run("--help").stdout


@pytest.mark.slow
@pytest.mark.parametrize("delta", [0, 0.3])
def test_lenience_saves_passes_and_changes_the_reply_unless_it_is_zero(follow, tmp_path, delta):
    run = follow("Lenient acceptance")
    replace_once(tmp_path / "decoder.py", "delta: float = 0.3", f"delta: float = {delta}")
    done = run("--json -m 30 --logit-bias 1040=9")  # so that " the" often gives it a match
    reply = json.loads(done.stdout)
    assert reply["drafted"] and done.returncode == bool(delta)
    assert reply["compare"]["verdict"] == ("bug" if delta else "same")
    assert reply["accepted"] or not delta


@pytest.mark.slow
def test_t5_prints_what_the_recipe_shows(capsys):
    from examples import t5

    recipe = RECIPES["A model of your own"]
    assert command_of(recipe) == 'python examples/t5.py "summarize: $(cat examples/tides.txt)"'
    t5.main("summarize: " + (ROOT / "examples/tides.txt").read_text("utf-8").rstrip("\n"))
    printed = capsys.readouterr().out
    assert printed.count("passes") == 2 and printed in recipe


@pytest.mark.slow
def test_t5_gives_transformers_own_tokens_whatever_is_guessed():
    import torch
    import transformers

    from examples.t5 import T5
    from fakes import Guessing, generate

    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "d_model": 32, "d_ff": 32, "d_kv": 8, "num_layers": 2}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, initializer_factor=5.0)
    model, source = transformers.T5ForConditionalGeneration(config).eval(), [5, 9, 7, 1]
    text = model.generate(torch.tensor([source]), max_new_tokens=20, do_sample=False)[0].tolist()
    half_right = Guessing(lambda seen: [*text[len(seen) :][:2], 49, 48])
    assert len(set(text)) > 3 and generate(T5(model, source), [0], 20, half_right) == text[1:]
