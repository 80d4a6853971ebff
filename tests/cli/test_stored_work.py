"""Stored work is reused only if it is the same work, and no output replaces another file."""

import hashlib
import json
import os
import runpy
from dataclasses import dataclass
from pathlib import Path

import pytest

from families import write_folder
from prompt_lookup.cli import flags, settings

LINES = b'{"prompt": "One"}\n{"prompt": "Two"}\n'


@pytest.fixture
def batch(command, copy, tmp_path):
    """Runs a batch. The result has the `output` file's bytes, and the lines `answered`."""

    def run(*more, lines=LINES):
        path = tmp_path / "out.jsonl"
        usual = "--model", copy, "--batch", "-", "--output", path, "-m", 2, "--drafter", "none"
        done = command("main", *usual, *more, stdin=lines)
        done.output = path.read_bytes()
        if done.code == 0:
            done.answered = sorted(json.loads(line)["line"] for line in done.output.splitlines())
        return done

    return run


def test_a_new_setting_counts_unless_it_opts_out():
    args = flags.parse(["--prompt", "a", "--seed", "1", "--dtype", "float32", "--quiet"])
    assert args.deciding() == {"seed": 1, "dtype": "float32"}
    assert args.deciding(only_the_cache=True) == {"dtype": "float32"}

    @dataclass(frozen=True)
    class Newer(settings.BatchSettings):
        new_flag: int = 0

    assert Newer().deciding() == {}
    assert Newer(new_flag=1).deciding() == Newer(new_flag=1).deciding(True) == {"new_flag": 1}


@pytest.mark.parametrize("neighbour", ["explain: bool", "top_k: int", "pure_mlx: bool"])
def test_a_flag_that_a_reader_adds_counts_for_the_prompt_cache(tmp_path, neighbour):
    source = Path(settings.__file__).read_text()
    added = f'skip_layer: int = flag(0, "N", "")\n    {neighbour}'
    (tmp_path / "changed.py").write_text(source.replace(neighbour, added))
    changed = runpy.run_path(str(tmp_path / "changed.py"))["PromptSettings"]
    assert changed(skip_layer=3).deciding(only_the_cache=True) == {"skip_layer": 3}


@pytest.mark.slow
def test_a_batch_is_not_resumed_under_other_settings_or_another_model(batch, copy):
    first = batch().output
    changes = "-m 1", "--temp 1", "--stop e", "--logprobs", "--dtype float16", "--seed 1", "-p More"
    for change in changes:
        done = batch(*change.split())
        assert (done.code, done.output) == (1, first) and "another input, model or" in done.err
    moved = copy.rename(copy.with_name("moved"))
    done = batch("--model", moved, "--drafter", "lookup", "--parallel", 1)
    assert (done.code, done.output) == (0, first)
    (moved / "generation_config.json").write_text('{"eos_token_id": 5}')
    assert batch("--model", moved).code == 1


def test_a_line_that_failed_is_answered_once_it_is_fixed(batch):
    broken = batch(lines=LINES.replace(b'"prompt": "Two"', b'"promt": "Two"'))
    kept = next(line for line in broken.output.splitlines() if b"error" not in line)
    repaired = batch()
    assert broken.code == 1 and repaired.answered == [1, 2] and repaired.output.startswith(kept)


@pytest.mark.parametrize(
    "more, options",
    [
        ([], {}),
        (["--no-thinking"], {"enable_thinking": False, "thinking": False}),
        (["--chat-template-config", '{"thinking": false}'], {"thinking": False}),
    ],
)
def test_an_output_of_format_version_1_resumes_and_becomes_private(
    batch, copy, tmp_path, more, options
):
    job = repr((str(copy), None, "", None, False, None, options, None)).encode()
    line_hash = hashlib.sha256(job + b'{"prompt": "One"}').hexdigest()[:16]
    old = (
        json.dumps({"line": 1, "id": None, "line_hash": line_hash, "text": "Old"}).encode() + b"\n"
    )
    (path := tmp_path / "out.jsonl").write_bytes(old)
    path.chmod(0o644)
    for _ in range(2):
        done = batch(*more)
        assert done.answered == [1, 2] and done.output.startswith(old)
    assert path.stat().st_mode & 0o777 == 0o600 and batch("-p", "Other").code == 1


@pytest.mark.slow
def test_a_last_result_is_kept_if_it_is_whole_and_made_again_if_not(batch, tmp_path):
    first = batch().output.splitlines()[0]
    compact = json.dumps(json.loads(first), separators=(",", ":")).encode()
    for left in (compact, first[:3], first[:10], first[:14], first[:-1]):
        (tmp_path / "out.jsonl").write_bytes(left)
        done = batch()
        assert done.answered == [1, 2] and done.output.startswith(compact) == (left == compact)


@pytest.mark.parametrize("flag", ["--output", "--trace", "--remember"])
@pytest.mark.parametrize(
    "data",
    [
        b'{"line": "Central", "stops": 49}',
        b'{"line": 4, "stops": 49}',
        b'{"line": 4, "st',
        b"x = 1\n",
        b"<!doctype html><title>Mine</title>",
    ],
)
def test_no_output_replaces_a_file_of_another_kind(refused, mistral, tmp_path, flag, data):
    (path := tmp_path / "mine").write_bytes(data)
    path.chmod(0o644)
    job = ("--batch", "-") if flag == "--output" else ("--prompt", "Hi")
    assert "mine" in refused("main", "--model", mistral, *job, flag, path, stdin=LINES)
    assert path.read_bytes() == data and path.stat().st_mode & 0o777 == 0o644


def test_every_file_with_the_user_s_text_is_private(batch, ask, tmp_path, request):
    request.addfinalizer(lambda umask=os.umask(0): os.umask(umask))  # noqa: B008
    batch()
    for _ in range(2):  # a page may replace an earlier one
        ask("-p", "Hi", "--trace", tmp_path / "page", "--remember", tmp_path / "memory")
    modes = {(tmp_path / name).stat().st_mode & 0o777 for name in ("out.jsonl", "page", "memory")}
    assert modes == {0o600}


@pytest.mark.slow
def test_a_prompt_cache_serves_another_sampler_but_no_other_config(ask, tmp_path):
    folder = write_folder(tmp_path / "model", "phi3")
    given = "--model", folder, "-p", "word " * 300, "-m", 1, "--prompt-cache", tmp_path / "kept"
    assert [ask(*given, *more)["cached_tokens"] for more in ([], ["--temp", 1])] == [0, 256]
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rope_theta": 777.0}))
    assert ask(*given)["cached_tokens"] == 0
