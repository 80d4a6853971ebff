import gc
import io
import json
import os
import shutil
import signal
import sys
from contextlib import suppress
from copy import copy as shallow_copy
from functools import cache
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from uuid import uuid4

import pytest
from filelock import FileLock

os.environ["MLX_ENABLE_TF32"] = "0"  # on GPUs that would round float32 matmuls
# The tests keep their priors, costs and kernels apart from the user's, and share only the models.
_usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
os.environ.setdefault("HF_HOME", str(_usual / "huggingface"))
_CACHE = Path(__file__).parent.parent / ".pytest_cache" / "user"
os.environ["XDG_CACHE_HOME"] = str(_CACHE)
os.environ.setdefault("OMP_NUM_THREADS", "1")  # each of pytest's workers has one core
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each command would compile the package again
gc.set_threshold(100_000)  # as the commands do


def pytest_sessionstart(session):
    import mlx.core as mx

    if mx.default_device() == mx.cpu:
        # It would call a C++ compiler for each new model. One test of the install leaves it on.
        mx.disable_compile()
        os.environ["MLX_DISABLE_COMPILE"] = "1"
        with suppress(AttributeError, OSError):  # only Linux has this
            # MLX hands each operation to another thread. That one now waits its turn, and takes
            # many at once, which saves a quarter of a tiny model's time.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        if sys.platform == "linux" and not hasattr(session.config, "workerinput"):
            import_module("prompt_lookup.runners.cpu.leaves")  # compile once, for all the workers


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "smol" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # torch and the others are then never searched for cycles


@pytest.fixture(autouse=True)
def own_backups(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / uuid4().hex))


def prepared(folder):
    """Fill the cache folder for this model now, so that no test sees the progress notes."""
    from prompt_lookup import load, load_prior

    with FileLock(_CACHE / f"{folder.name}.lock"):  # one worker does it, while the others wait
        load_prior(load(folder)[1])
    return folder


@pytest.fixture(scope="session")
def mistral(tmp_path_factory):
    """A folder with a tiny random Mistral and the real tokenizer. Do not change it."""
    from folders import random_model, save

    return prepared(save(random_model(vocab_size=32768), tmp_path_factory.mktemp("mistral")))


@pytest.fixture
def no_prior(monkeypatch):
    """Turn off the prior, which takes seconds to index for each new tokenizer."""
    monkeypatch.setattr("prompt_lookup.drafters.factory.load_prior", lambda tokenizer: None)


@pytest.fixture(scope="session")
def tokenizer(mistral):
    from prompt_lookup import Tokenizer

    return Tokenizer(mistral)


@pytest.fixture
def say(monkeypatch, tokenizer):
    """Make `load` give a model that answers any prompt with this text, and then stops."""
    from fakes import saying

    def install(text, **options):
        model = saying(tokenizer, text, **options)
        monkeypatch.setattr("prompt_lookup.runners.load.load", lambda *_: (model, tokenizer))
        return model

    return install


@pytest.fixture
def copy(mistral, tmp_path):
    """A copy of the tiny Mistral's folder that a test may change."""
    return shutil.copytree(mistral, tmp_path / "copy")


@pytest.fixture(scope="session")
def smol():
    """The real SmolLM2-360M-Instruct, which is also the default with no GPU."""
    from folders import SMOL
    from prompt_lookup.loading.hub import locate

    return prepared(locate(SMOL))


@pytest.fixture
def signals():
    """Restore default signal handling, since `nohup` and a shell's `&` ignore some signals."""
    usual = {signal.SIGINT: signal.default_int_handler, signal.SIGHUP: signal.SIG_DFL}
    before = {number: signal.signal(number, handler) for number, handler in usual.items()}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.fixture
def command(capsys, monkeypatch):
    """Run main.py, convert.py or bench.py in this process."""

    def run(name, *arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capsys.readouterr()
        numbers, code = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT), 0
        handlers = [signal.getsignal(number) for number in numbers]
        try:
            import_module(name).main()
        except SystemExit as exit:
            code = exit.code
        finally:
            list(map(signal.signal, numbers, handlers))
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return run


@pytest.fixture
def refused(command):
    """Run a command that must fail with one line, and return that line."""

    def run(*arguments, **options):
        result = command(*arguments, **options)
        assert result.code and not result.out
        assert result.err.startswith("error: ") and result.err.count("\n") == 1
        return result.err

    return run


@pytest.fixture(scope="session")
def load_mistral_once(mistral):
    """A cached `load`, since loading the tiny Mistral again would take most of a run's time."""
    from prompt_lookup import load

    once = cache(load)

    def load_once(name, *options):
        if name != str(mistral):
            return load(name, *options)
        model, tokenizer = once(name, *options)
        return shallow_copy(model), tokenizer  # --context changes it

    return load_once


@pytest.fixture
def ask(command, mistral, load_mistral_once, monkeypatch):
    """What main.py --json prints for the tiny Mistral."""
    monkeypatch.setattr("prompt_lookup.runners.load.load", load_mistral_once)

    def run(*arguments, **options):
        result = command("main", "--model", mistral, "-m", 12, "--json", *arguments, **options)
        assert result.code == 0, result.err
        return json.loads(result.out)

    return run


@pytest.fixture
def traced(command, say, tmp_path):
    """The page of --trace for a scripted reply, and what --json printed."""
    from traces import PROMPT, REPLY

    def run(*flags, prompt=PROMPT, reply=REPLY):
        say(reply)
        path = tmp_path / "trace.html"
        done = command("main", "--prompt", prompt, "--json", "--trace", path, *flags)
        assert done.code == 0 and "holds your prompt" in done.err, done.err
        run.stderr = done.err
        return path, json.loads(done.out)

    return run
