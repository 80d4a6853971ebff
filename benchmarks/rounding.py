"""How far each path's logits are from float32's: python -m benchmarks.rounding MODEL QUANTIZED

QUANTIZED is what `convert.py -q` made of MODEL. With `dtype` float32, the CPU kernels do not round
a quantized model's activations, so the two errors can be told apart. For Linux with no GPU.
"""

import sys
from pathlib import Path

import numpy as np

from prompt_lookup import load
from prompt_lookup.cli.tables import print_table
from prompt_lookup.target import to_numpy

_TEXT, _TOKENS = Path(__file__).parent.parent / "examples" / "tides.txt", 128


def _logits(name: str, dtype: str | None = None, pure_mlx: bool = False) -> np.ndarray:
    model, tokenizer = load(name, dtype, pure_mlx)
    return to_numpy(model(tokenizer.encode(_TEXT.read_text("utf-8"))[:_TOKENS], model.make_cache()))


def _measure(whole: str, quantized: str) -> None:
    reference, unrounded = _logits(whole, "float32", True), _logits(quantized, "float32")
    pairs = {
        "16 bits, MLX": (_logits(whole, pure_mlx=True), reference),
        "16 bits, our kernels": (_logits(whole), reference),
        "quantized weights alone": (unrounded, reference),
        "with activations rounded too": (rounded := _logits(quantized), reference),
        "that rounding alone": (rounded, unrounded),
    }
    rows = [[name, f"{np.abs(a - b).mean():.5f}"] for name, (a, b) in pairs.items()]
    print_table([["", "mean error of a logit"], *rows])


if __name__ == "__main__":
    _measure(*sys.argv[1:])
