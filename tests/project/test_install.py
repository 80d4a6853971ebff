"""Every way to install gives one import name and two commands, with the source as it is."""

import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import distributions

import pytest

from folders import ROOT

_OPTIONS = "--quiet", "--no-deps", "--no-build-isolation", "--no-compile"
PIP = sys.executable, "-m", "pip", "install", *_OPTIONS
GIT = "git", "-c", "user.name=test", "-c", "user.email=test@localhost"


@pytest.fixture
def clone(tmp_path):
    ignored = shutil.ignore_patterns(
        ".*", "tests", "docs", "__pycache__", "mlx_model", "build", "*.egg-info"
    )
    return shutil.copytree(ROOT, tmp_path / "clone", symlinks=True, ignore=ignored)


def run(*arguments, cwd, path=""):
    environment = os.environ | {"PYTHONPATH": str(path)}
    return subprocess.check_output(arguments, cwd=cwd, env=environment, stdin=subprocess.DEVNULL)


def install(archive, clone, tmp_path):
    """Build and install a wheel, which must hold exactly the package's files, unchanged."""
    run(*PIP, "--target", site := tmp_path / "site", archive, cwd=tmp_path)
    assert {p.name for p in site.iterdir() if p.suffix != ".dist-info"} == {"prompt_lookup", "bin"}
    for path in (clone / "prompt_lookup").rglob("*.*"):
        if path.suffix != ".pyc":
            assert (site / path.relative_to(clone)).read_bytes() == path.read_bytes()
    (package,) = distributions(path=[str(site)])
    needed = [line for line in package.requires if "extra ==" not in line]
    assert len(needed) == len((ROOT / "requirements.txt").read_text().splitlines())
    return site


@pytest.mark.slow
def test_a_zip_installs_though_pip_unpacks_its_links_as_text(tmp_path, clone):
    for step in ("init -q", "add -A", "commit -qm all", "archive -o all.zip HEAD"):
        run(*GIT, *step.split(), cwd=clone)
    install(clone / "all.zip", clone, tmp_path)


@pytest.mark.slow
def test_an_sdist_s_commands_and_import_work_beside_files_of_the_same_names(
    tmp_path, clone, mistral, ask, monkeypatch
):
    run(sys.executable, "-m", "build", "--no-isolation", "--sdist", cwd=clone)
    (sdist,) = (clone / "dist").iterdir()
    site = install(sdist, clone, tmp_path)
    for path in ROOT.glob("*.py"):
        (tmp_path / path.name).write_text("raise SystemExit('the user\\'s own file was run')")
    there = {"cwd": tmp_path, "path": site}
    run(site / "bin" / "prompt-lookup-convert", "--hf-path", mistral, **there)
    monkeypatch.delenv("MLX_DISABLE_COMPILE", raising=False)  # so this runs just as on a Mac
    flags = "--prompt", "Hi", "-m", "12", "--json", "--pure-mlx"
    reply = run(site / "bin" / "prompt-lookup", *flags, **there)
    assert json.loads(reply)["tokens"] == ask("--prompt", "Hi")["tokens"]
    code = "import prompt_lookup as p; print(type(p.load(pure_mlx=True)[0].target).__module__)"
    assert run(sys.executable, "-c", code, **there) == b"prompt_lookup.model\n"
    code = "import prompt_lookup.main, sys; print('mlx' in sys.modules)"
    assert run(sys.executable, "-c", code, **there) == b"False\n"


@pytest.mark.slow
def test_an_edit_to_decoder_py_shows_in_a_checkout_and_in_an_editable_install(
    tmp_path, clone, mistral
):
    run(*PIP, "--prefix", tmp_path / "prefix", "--editable", clone, cwd=tmp_path)
    with open(clone / "decoder.py", "a") as file:
        file.write("print('edited')\n")
    flags = "--model", mistral, "--prompt", "Hi", "-m", "1", "--pure-mlx"
    assert run(sys.executable, "main.py", *flags, cwd=clone).startswith(b"edited\n")
    (site,) = {path.parent for path in (tmp_path / "prefix").rglob("*.pth")}
    code = (
        f"import site, importlib.util as u; site.addsitedir({str(site)!r})\n"
        "import prompt_lookup.decoder; print(u.find_spec('model'), u.find_spec('main'))"
    )
    assert run(sys.executable, "-c", code, cwd=tmp_path) == b"edited\nNone None\n"


@pytest.mark.parametrize(
    "target, version, needed",
    [("demo", (3, 9), "3.10"), ("test", (3, 10), "3.11"), ("test", (3, 15), "3.14")],
)
def test_make_says_when_python_will_not_do(clone, target, version, needed):
    (clone / "sitecustomize.py").write_text(f"import sys; sys.version_info = {version}")
    python = f"PYTHON=PYTHONPATH=. {sys.executable}"
    result = subprocess.run(["make", target, python], cwd=clone, capture_output=True, text=True)
    assert result.returncode and needed in result.stderr
    assert not list(clone.glob(".venv*"))
