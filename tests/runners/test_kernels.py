"""The CPU kernels: right for every format, size and vector width, and the same to the bit."""

import copy
import gc
import os
import pickle
import platform
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from benchmarks.random_mistral import NARROW, write_mistral
from fakes import generate, needs_kernels, rounds_bfloat16_inputs, tiny
from prompt_lookup import AutoDrafter, Drafter, PromptLookupDecoder, Sampler, load
from prompt_lookup.core.logits import to_numpy

pytestmark = needs_kernels
ROOT = Path(__file__).parents[2]
IDS = np.random.default_rng(0).integers(24, size=45).tolist()
ODD, WHOLE = (70, 101, 3, 1, 18), (128, 256, 4, 2, 32)
FORMATS = {
    "float32": {"sizes": ODD},
    "float16": {"sizes": ODD, "dtype": mx.float16},
    "bfloat16": {"sizes": ODD, "dtype": mx.bfloat16},
    "4 bits": {"sizes": WHOLE, "dtype": mx.float16, "bits": 4},
    "4 bits by_32": {"sizes": WHOLE, "dtype": mx.bfloat16, "bits": 4, "group": 32},
    "4 bits by_128": {"sizes": WHOLE, "dtype": mx.bfloat16, "bits": 4, "group": 128},
    "8 bits": {"sizes": WHOLE, "dtype": mx.bfloat16, "bits": 8, "group": 32},
}


def logits(model):
    return to_numpy(model(IDS, model.make_cache()))


@pytest.mark.parametrize(
    "name", [x if x == "float32" else pytest.param(x, marks=pytest.mark.slow) for x in FORMATS]
)
def test_logits_are_those_of_the_same_weights_in_float32(name):
    reference = tiny(**FORMATS[name])
    reference.set_dtype(mx.float32)
    error = np.abs(logits(tiny("kernels", **FORMATS[name])) - logits(reference)).mean()
    if name.startswith("4 bits"):  # these round their inputs too
        whole = tiny(**FORMATS[name] | {"bits": None, "dtype": mx.float32})
        assert error < np.abs(logits(whole) - logits(reference)).mean() / 5
    elif name == "bfloat16" and rounds_bfloat16_inputs():
        assert error < np.abs(logits(tiny(**FORMATS[name])) - logits(reference)).mean()
    else:
        assert error < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, window, limit",
    [
        ("float32", None, 270),  # past a growth of the cache
        *zip(FORMATS, [21, None, 21, None, 21, None, 21], [30] * 7, strict=True),
    ],
)
def test_logits_are_the_same_to_the_bit_for_any_draft_chunk_and_threads(name, window, limit):
    def kept_logits(drafter, chunk, threads):
        model = tiny("kernels", window, threads=threads, **FORMATS[name])
        model.prefill_step = chunk
        steps = PromptLookupDecoder(model, drafter, Sampler(temp=2.0)).steps(IDS, limit)
        return np.concatenate([step.logits[step.rows] for step in steps])

    plain = kept_logits(Drafter(), 1, 1)
    for n, chunk, threads in [(1, 7, 2), (6, 128, 3), (31, 16, 1)]:
        np.testing.assert_array_equal(kept_logits(AutoDrafter(n), chunk, threads), plain)


@pytest.mark.slow
@pytest.mark.parametrize("bits", [4, 8])
def test_quantized_weights_stay_packed(bits):
    packed, whole = (tiny("kernels", dtype=mx.float16, sizes=WHOLE, bits=b) for b in (bits, None))
    assert weight_memory(packed).nbytes == weight_memory(whole).nbytes * (bits + 0.5) / 16


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86's narrower widths")
@pytest.mark.parametrize(
    "lanes, cpu, formats",
    [  # attention has float32
        (8, "haswell", ["bfloat16", "4 bits"]),  # the others have the same code as at 16
        (4, "nehalem", ["float16", "bfloat16", "4 bits", "8 bits"]),
    ],
    ids=["8", "4"],
)
def test_a_narrower_vector_passes_the_same_tests(lanes, cpu, formats):
    """Each width is compiled once, and then kept with the tests' other kernels."""
    from prompt_lookup.runners.cpu.formats import LANES

    if lanes >= LANES:
        pytest.skip("this CPU has nothing wider")
    features = "+sse4.2" + ",+avx,+avx2,+fma,+f16c" * (lanes == 8)
    environment = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    code = f"""
from test_kernels import *
for name in {formats}:
    test_logits_are_those_of_the_same_weights_in_float32(name)
    test_logits_are_the_same_to_the_bit_for_any_draft_chunk_and_threads(name, 21, 30)
from prompt_lookup.runners.cpu.formats import LANES
assert LANES == {lanes}"""
    assert subprocess.run([sys.executable, "-c", code], env=environment).returncode == 0


ONE_KERNEL = """
import logging, sys
logging.basicConfig(level=logging.INFO)
import numpy as np
from prompt_lookup.runners.cpu.compiled import run, task

x, y = np.float32([[3, 4]]), np.zeros(2, np.float32)
run((x, np.float32([0, 1]), y), (0, task("rows", "rotate"), 1, 1, 1, 2, 1))
print(y, "numba" in sys.modules)
"""


@pytest.mark.slow
def test_a_kernel_is_compiled_once_and_again_if_it_is_damaged_and_loads_without_numba(tmp_path):
    def compiles():
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "PYTHONPATH": str(ROOT)}
        command = [sys.executable, "-c", ONE_KERNEL]
        done = subprocess.run(command, env=environment, capture_output=True, check=True, text=True)
        assert done.stdout == f"[-4.  3.] {'Compiling' in done.stderr}\n"
        return "Compiling" in done.stderr

    assert compiles() and not compiles()
    (path,) = tmp_path.glob("*/kernels/*/rows-rotate")
    data = path.read_bytes()
    path.write_bytes(data[:400] + bytes(400) + data[800:])
    assert compiles()


def test_an_array_with_gaps_is_refused():
    matrix = tiny("kernels").embed_tokens
    with pytest.raises(ValueError, match="contiguous"):
        matrix.as_linear(np.repeat(matrix(mx.array([1, 2])), 2, axis=1)[:, ::2])


@pytest.mark.slow
def test_nothing_is_compiled_once_the_model_is_loaded():
    from numba.core import event

    model = tiny("kernels", **FORMATS["4 bits"])
    with event.install_recorder("numba:compile") as recorder:
        assert len(list(PromptLookupDecoder(model, AutoDrafter(9)).generate(IDS, 300))) == 300
    assert not recorder.buffer


@pytest.mark.slow
def test_mlx_never_holds_more_than_a_few_of_the_weights(tmp_path):
    write_mistral(tmp_path, NARROW)
    mx.reset_peak_memory()
    before, (model, _) = mx.get_active_memory(), load(tmp_path)
    assert mx.get_peak_memory() - before < 0.6 * weight_memory(model.target).nbytes


def weight_memory(model):
    """The block of bytes that holds all the matrices, without the spare bytes for aligning it."""
    return model.embed_tokens.memory.base[:-64]


def test_a_copy_of_a_model_outlives_the_original_and_a_pickle_is_refused():
    model = tiny("kernels")
    wanted, twin = generate(model, [1, 2, 3], 8), copy.deepcopy(model)
    assert weight_memory(twin).ctypes.data == weight_memory(model).ctypes.data
    del model
    gc.collect()
    assert generate(twin, [1, 2, 3], 8) == wanted
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(twin.embed_tokens)


@pytest.mark.parametrize("options", [{}, {"qkv_bias": True, "qk_norm": True}], ids=str)
def test_a_recorded_block_gives_the_bits_of_a_block_that_is_called(options):
    model = tiny("kernels", sizes=WHOLE, **options)
    assert all(block.recording for block in model.layers)
    assert np.array_equal(model(IDS[:9], model.make_cache()), logits(model)[:9])  # 45 are called


def test_a_part_of_a_block_that_a_program_replaces_is_called():
    model = tiny("kernels", sizes=WHOLE)
    before = model(IDS[:3], model.make_cache())
    down_proj = model.layers[0].mlp.down_proj
    model.layers[0].mlp.down_proj = lambda x: 2 * down_proj(x)
    assert not np.allclose(model(IDS[:3], model.make_cache()), before)
