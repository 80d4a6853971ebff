"""The wheel installs one import name and two commands, which work beside anyone's model.py."""

import json
import os
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    target = tmp_path_factory.mktemp("site")
    pip = sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"
    subprocess.run([*pip, "--target", target, ROOT], check=True)
    return target


def test_only_prompt_lookup_is_installed_and_it_needs_what_requirements_txt_lists(site):
    assert {p.name for p in site.iterdir() if p.suffix != ".dist-info"} == {"prompt_lookup", "bin"}
    (package,) = distributions(path=[str(site)])
    assert len(package.requires) == len((ROOT / "requirements.txt").read_text().splitlines())


def test_the_commands_and_the_import_work_from_a_folder_with_the_same_file_names(
    site, tmp_path, mistral, ask
):
    for path in ROOT.glob("*.py"):
        if path.name != "prompt_lookup.py":
            (tmp_path / path.name).write_text("raise SystemExit('the user\\'s own file was run')")

    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output(arguments, cwd=tmp_path, env=environment, input=b"")

    run(site / "bin" / "prompt-lookup-convert", "--hf-path", mistral)
    reply = json.loads(run(site / "bin" / "prompt-lookup", "--prompt", "Hi", "-m", "12", "--json"))
    assert reply["tokens"] == ask("--prompt", "Hi")["tokens"]
    code = "import prompt_lookup as p; print(type(p.load()[0]).__module__)"
    assert run(sys.executable, "-c", code) == b"prompt_lookup.model\n"


def test_make_says_when_python_will_not_do(tmp_path):
    for name in ("Makefile", "requirements.txt"):
        (tmp_path / name).write_bytes((ROOT / name).read_bytes())
    result = subprocess.run(["make", "demo", "PYTHON=false"], cwd=tmp_path, capture_output=True)
    assert result.returncode and b"Python 3.10 or later" in result.stderr
    assert not (tmp_path / ".venv").exists()
