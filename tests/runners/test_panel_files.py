"""Weights that were laid out once are mapped, but never if they are stale or damaged."""

import os

import mlx.core as mx
import numpy as np
import pytest

from fakes import needs_kernels
from prompt_lookup import load

pytestmark = needs_kernels


@pytest.fixture
def panel_files(monkeypatch, tmp_path):
    from prompt_lookup.runners.cpu import panel_files

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(panel_files, "_SMALLEST", 0)
    monkeypatch.setattr(panel_files, "_SPARE_DISK", 0)
    return panel_files


def run(folder, dtype=None):
    """The logits, and whether the weights were mapped."""
    model, _ = load(folder, dtype)
    logits = model([1, 5, 9], model.make_cache(), last_only=True)
    return logits.tolist(), not model.target.embed_tokens.memory.flags.writeable


@pytest.mark.slow
def test_a_second_run_maps_them_unless_anything_has_changed(panel_files, copy, tmp_path):
    right, _ = run(copy)
    assert run(copy) == (right, True)
    (path,) = tmp_path.glob("*/weights/*")
    data = path.read_bytes()
    flipped = data[:999] + bytes([data[999] ^ 1]) + data[1000:]
    for damaged in (b"", data[:-1], data[: len(data) // 2], flipped, bytes(len(data))):
        path.write_bytes(damaged)
        assert run(copy) == (right, False) and path.read_bytes() == data

    rounded, is_mapped = run(copy, "bfloat16")
    assert rounded != right and not is_mapped and run(copy, "bfloat16") == (rounded, True)

    before = (file := copy / "model.safetensors").stat()
    weights = mx.load(str(file))
    mx.eval(weights)
    mx.save_safetensors(str(file), {name: 2 * x for name, x in weights.items()})
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    changed, is_mapped = run(copy)
    assert changed != right and not is_mapped


def test_the_folder_is_bounded_and_the_least_used_goes_first(panel_files, monkeypatch, tmp_path):
    monkeypatch.setattr(panel_files, "_MOST_IN_ALL", 2500)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = panel_files.path_for((), "").parent
    for age, name in enumerate("ab"):
        panel_files.save(folder / name, np.ones(1000, np.uint8))
        os.utime(folder / name, (age, age))
    assert panel_files.mapped(folder / "a", 1000).sum() == 1000
    panel_files.save(folder / "c", np.ones(1000, np.uint8))
    panel_files.save(folder / "too large", np.ones(2000, np.uint8))
    assert sorted(os.listdir(folder)) == ["a", "c"]
