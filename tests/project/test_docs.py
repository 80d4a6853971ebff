"""The docs' examples run, their links work, and their lists are complete."""

import inspect
import os
import re
import shlex
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

import prompt_lookup
from benchmarks.replay import Recording, read_curves, replay
from fakes import generate, needs_kernels, tiny
from folders import ROOT
from prompt_lookup import load
from prompt_lookup.cli.settings import MODES

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


@pytest.fixture
def run(tmp_path, smol):
    """Run a command in a stand-in for the checkout, whose default model is SmolLM2."""
    (tmp_path / "mlx_model").symlink_to(smol)
    for name in ("main.py", "bench.py", "benchmarks", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / "longest.py").write_text(blocks(ROOT / "docs/write-a-drafter.md", "python")[0])
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    def run(*command):
        imports = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
        environment = os.environ | {"PYTHONPATH": imports, "PATH": path}
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    return run


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/write-a-drafter.md"])
def test_the_python_runs_and_prints(run, page):
    assert "".join(
        run(sys.executable, "-c", code) for code in blocks(ROOT / page, "python")
    ).strip()


def test_the_tutorial_s_drafter_runs_with_a_model_and_is_scored(run):
    script = "".join(blocks(ROOT / "docs/write-a-drafter.md", "sh"))
    output = run("bash", "-e", "-c", script.replace("--max-tokens 60", "--max-tokens 16"))
    assert int(re.search(r"Drafts: (\d+) of", output)[1]) > 0
    assert "Speed-up" in output and output.count("modelled speedup") == 2


@needs_kernels  # the lesson prints what they compute, and a GPU rounds differently
def test_the_passes_that_the_lesson_prints_are_those_that_its_command_makes(
    smol, command, monkeypatch
):
    def passes(text):  # another CPU may round a percentage the other way
        found = re.findall(r"^pass \d+:.*\n(?:  .*\n)+", text, re.M)
        return {re.sub(r"\d+%", "%", x): [*map(int, re.findall(r"(\d+)%", x))] for x in found}

    monkeypatch.setattr("prompt_lookup.runners.load.load", cache(load))  # it takes 1.4 GB
    monkeypatch.setattr("prompt_lookup.runners.cpu.panel_files.save", lambda *_: None)
    page = ROOT / "docs/how-it-works.md"
    examples = [*zip(blocks(page, "sh"), blocks(page, "text"), strict=False)]
    assert [len(passes(printed)) for _, printed in examples] == [1, 2]
    for line, printed in examples:
        python, script, *flags = shlex.split(line.replace("\\\n", ""))
        assert (python, script) == ("python", "main.py")
        made = passes(command("main", *flags).err)
        for text, percentages in passes(printed).items():
            assert made[text] == pytest.approx(percentages, abs=1)


EXERCISES = ROOT / "docs/exercises.md"


def test_the_first_exercise_s_answer_passes_its_check_and_wrong_ones_are_told_why():
    from examples.check_my_answer import first_mistake

    answer = next(block for block in blocks(EXERCISES, "python") if "def accept" in block)

    def told(old="", new=""):
        assert old in answer
        exec(answer.replace(old, new), mine := {})
        return first_mistake(mine)

    assert told() is None
    assert "longest" in told("(3, 2, 1)", "(1, 2, 3)")
    assert "itself" in told("range(n, len(text))", "range(len(text), 0, -1)")
    assert "one token more" in told("picks[: n + 1]", "picks[:n]")
    assert "IndexError" in told("n < len(draft) and ", "")
    assert "no function" in told("def accept", "def except_")


def test_the_check_takes_a_file_with_all_the_answers_and_names_one_that_does_not_run(tmp_path):
    def check(text):
        (tmp_path / "mine.py").write_text(text)
        command = [sys.executable, ROOT / "examples" / "check_my_answer.py", "mine.py"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert check("\n".join(blocks(EXERCISES, "python"))).stdout.startswith("All right")
    broken = check("\ndef lookup(:")
    assert broken.returncode == 1 and broken.stderr.count("\n") == 1 and "line 2" in broken.stderr


@pytest.mark.parametrize("name", ["Fork", "Doubling", "Timed"])
def test_an_exercise_s_drafter_saves_passes(name):
    exec("".join(blocks(EXERCISES, "python")), answers := {})
    text = [*range(20), 3, 30, 31, *range(20), 3, 30, 31]
    assert replay([Recording(text, text)], answers[name], read_curves()["flat"])[0].passes < 20


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r'(?:\]\(|src=")(?!https:)([^)"]+)', page.read_text("utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings
            ], link


def test_the_reference_has_every_flag_json_key_and_public_name(command, ask):
    helps = "".join(command("main", f"--{kind.mode}=x", "--help").out for kind in MODES)
    helps += command("convert", "--help").out
    flags = set(re.findall(r"(?<=  |, )--\w[\w-]+", helps)) - {"--help"}
    assert {"--draft-from", "--q-bits"} <= flags
    names = flags | set(ask("--prompt", "a")) | set(prompt_lookup.__all__)
    reference = "".join((ROOT / f"docs/{x}.md").read_text("utf-8") for x in ("reference", "python"))
    assert not names - set(re.findall(r"`([\w-]+)", reference))


@pytest.mark.parametrize("prompt", [[7], [1, 2, 3, 4, 5] * 4])
@pytest.mark.parametrize("eos", [None, 9])
def test_the_minimal_example_gives_the_plain_output_in_fewer_passes(prompt, eos):
    from examples import minimal

    model = tiny(vocab=12)
    model.eos_ids = frozenset([eos])
    passes = list(minimal.generate(model, prompt, 40))
    assert [t for tokens in passes for t in tokens if t != eos] == generate(model, prompt, 40)
    assert eos or len(passes) < 40


def test_the_minimal_example_prints_what_main_py_does(run, smol, command, tmp_path):
    model = tmp_path / "float32"  # in bfloat16, a near-tie could separate the two replies
    assert not command("convert", "--hf-path", smol, "--mlx-path", model, "--dtype", "float32").code
    prompt = "Say this twice: the tide is turning."
    reply = run(sys.executable, "main.py", "--model", model, "-m", "200", "--quiet", "-p", prompt)
    output = run(sys.executable, "examples/minimal.py", prompt, model)
    shutil.rmtree(model)  # it takes 1.4 GB
    assert re.fullmatch(re.escape(reply) + r"\d\.\d\d tokens per pass\n", output)


def test_the_reference_s_signatures_are_those_of_the_code():
    """A signature may leave out the last parameters, and any default."""
    python = (ROOT / "docs/python.md").read_text("utf-8")
    pl, checked = prompt_lookup, 0
    for row in re.findall(r"^\| `.*", python, re.M):
        for place, name, written in re.findall(r"(^\| )?`(?:\w+\.)?(\w+)\((.*?)\)`", row):
            members = pl.PromptLookupDecoder, pl.Tokenizer, pl.Budget, pl.Grammar, pl.AutoDrafter
            homes = [home for home in [pl] * bool(place) + [*members] if hasattr(home, name)]
            if homes and written:
                real = signature_of(getattr(homes[0], name))
                for shown, parameter in zip(written.split(", "), real.split(", "), strict=False):
                    assert shown in (parameter, parameter.split("=")[0]), f"{name}({real})"
                checked += 1
    assert checked >= 20


def signature_of(function):
    parameters = inspect.signature(function).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(plain))[1:-1].replace("'", '"')


def test_the_map_has_every_folder_of_the_package():
    page = (ROOT / "docs/how-it-works.md").read_text("utf-8")
    package = ROOT / "prompt_lookup"
    folders = {str(file.parent.relative_to(package)) for file in package.glob("*/**/*.py")}
    assert set(re.findall(r"^\| `([\w/]+)/` \|", page, re.M)) == folders | {"data"}
