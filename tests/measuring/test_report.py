"""--report passes on a sound model, and each of its checks fails on a sabotaged one."""

import getpass
import json
import os
import socket
from functools import partial

import mlx.core as mx
import numpy as np
import pytest

from benchmarks.replay import read_curves
from fakes import BACKENDS, generate, tiny
from prompt_lookup import load
from prompt_lookup.core.runner import Runner
from prompt_lookup.measuring import survey as report
from prompt_lookup.measuring.exactness import Probe, check_reply, check_rows
from prompt_lookup.model import KVCache
from prompt_lookup.system import machine

TEXT = np.random.default_rng(0).integers(24, size=80).tolist()


class Sabotaged:
    def __init__(self, model, spoil):
        self.model, self.spoil = model, spoil

    def __getattr__(self, name):
        return getattr(self.model, name)

    def __call__(self, tokens, cache, positions=None, mask=None, last_only=False):
        if last_only or len(tokens) == 1:
            return self.model(tokens, cache, positions, mask, last_only)
        return self.spoil(self.model, tokens, cache, positions, mask)


def without_mask(model, tokens, cache, positions, mask):
    return model(tokens, cache, positions)


def without_positions(model, tokens, cache, positions, mask):
    return model(tokens, cache, None, mask)


def seeing_ahead(model, tokens, cache, positions, mask):
    mask = mask.copy()
    mask[0, 1], mask[-1, 0] = True, False
    return model(tokens, cache, positions, mask)


def not_finite(model, *inputs):
    return model(*inputs) * float("nan")


def wrong_when_long(model, tokens, cache, positions, mask):
    return model(tokens, cache, positions + 3 * (cache.offset > 500), mask)


def failures(model, is_bit_exact=False):
    checks = list(check_rows(model, Probe(model), TEXT, is_bit_exact))
    assert [check["shape"] for check in checks] == ["chain", "tree"]
    return [check["shape"] for check in checks if not check["passed"]]


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
@pytest.mark.parametrize(
    "spoil, shapes",
    [
        (None, []),
        (without_mask, ["tree"]),
        (without_positions, ["tree"]),
        (not_finite, ["chain", "tree"]),
    ],
)
def test_the_rows_check_fails_for_the_shapes_that_are_wrong(backend, dtype, spoil, shapes):
    model = tiny(backend, dtype=dtype)
    assert failures(Sabotaged(model, spoil) if spoil else model, backend == "kernels") == shapes


def test_the_rows_check_finds_a_row_that_sees_ahead_and_a_cache_that_keeps_wrong_rows(monkeypatch):
    assert failures(Sabotaged(tiny(), seeing_ahead)) == ["chain", "tree"]
    keep = KVCache.keep
    monkeypatch.setattr(KVCache, "keep", lambda cache, rows: keep(cache, range(len(rows))))
    assert failures(tiny()) == ["tree"]


def test_a_near_tie_is_told_from_a_bug():
    model = tiny()
    first, *_ = plain = generate(model, TEXT, 5)
    assert check_reply(model, TEXT, plain, plain)["verdict"] == "same"
    other = (first + 1) % 24
    assert check_reply(model, TEXT, plain, [other])["verdict"] == "bug"
    assert check_reply(model, TEXT, plain, plain[:3])["position"] == 4
    model.lm_head.weight[other] = model.lm_head.weight[first] * (1 - 1e-6)
    assert check_reply(model, TEXT, plain, [other])["verdict"] == "near-tie"


@pytest.fixture
def quick(monkeypatch):
    for name in ("_COSTS_SECONDS", "_GAINS_SECONDS"):
        monkeypatch.setattr(report, name, 0)
    return "--report", "-m", 12, "--context", 700


def test_the_page_has_its_parts_and_nothing_private(command, mistral, quick, tmp_path):
    done = command("main", "--model", mistral, "--draft-model", mistral, *quick)
    assert done.code == 0 and "Is it right here? Yes" in done.out and "Timing" in done.err
    for private in (mistral.name, str(mistral.parent), socket.gethostname(), getpass.getuser()):
        assert private not in done.out.split() and (len(private) < 8 or private not in done.out)
    (path := tmp_path / "curves.json").write_text(done.out.split("```")[1].removeprefix("json"))
    assert {name: curve(1) for name, curve in read_curves(path).items()} == {"tree": 1, "chain": 1}
    assert done.out.count("| open chat") == 4 + machine.has_gpu()  # mlx-lm is timed on a GPU
    assert "auto and draft model" in done.out


@pytest.mark.slow
@pytest.mark.parametrize(
    "spoil, contexts, has_bug",
    [(wrong_when_long, {638}, False), (lambda model, *x: -model(*x), {40, 638}, True)],
)
def test_a_failed_check_gives_the_status_1(
    command, mistral, quick, monkeypatch, spoil, contexts, has_bug
):
    model, tokenizer = load(mistral)
    loaded = Runner(Sabotaged(model, spoil)), tokenizer
    monkeypatch.setattr("prompt_lookup.runners.load.load", lambda *_: loaded)
    monkeypatch.setattr(report, "_LONG", 638)
    # By the clock, auto might make no guess at all for a random model.
    monkeypatch.setattr(report, "AutoDrafter", partial(report.AutoDrafter, 3))
    done = command("main", *quick, "--json", "--quiet")
    found = json.loads(done.out)
    assert done.code == 1 and not found["passed"] and done.err.count("\n") == 1
    assert {check["context"] for check in found["rows"] if not check["passed"]} == contexts
    assert any(check["verdict"] == "bug" for check in found["replies"]) == has_bug


@pytest.mark.slow
def test_mlx_lm_is_timed_where_there_is_a_gpu(command, mistral, quick, monkeypatch):
    loaded = load(mistral, pure_mlx=True)
    monkeypatch.setattr("prompt_lookup.runners.load.load", lambda *_: loaded)
    monkeypatch.setattr("prompt_lookup.system.machine.has_gpu", lambda: True)
    monkeypatch.setattr(report, "TASKS", {task: text[:40] for task, text in report.TASKS.items()})
    found = json.loads(command("main", "--model", mistral, *quick, "-m", 3, "--json").out)
    assert found["passed"] and [gain["engine"] for gain in found["gains"]].count("mlx-lm") == 3


@pytest.mark.parametrize("chosen, expected", [(None, "0"), ("1", "1")])
def test_commands_turn_tf32_off_unless_the_user_chose(command, monkeypatch, chosen, expected):
    monkeypatch.delenv("MLX_ENABLE_TF32")
    if chosen:
        monkeypatch.setenv("MLX_ENABLE_TF32", chosen)
    command("main", "--version")
    assert os.environ["MLX_ENABLE_TF32"] == expected
