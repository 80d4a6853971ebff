"""Model Mistral-7B over two Macs: python -m benchmarks.two_macs REPLIES TOKENIZER

Nothing here is measured on a Mac. Recorded replies are replayed on a made-up clock, in which each
Mac does half of a pass's arithmetic, and every exchange waits for the link.
"""

import sys
from functools import partial
from pathlib import Path

from benchmarks.replay import Score, read_curves, read_replies, replay
from prompt_lookup import AutoDrafter, Tokenizer, load_prior
from prompt_lookup.cli.tables import print_table

_PASS_MS, _CURVE = 15, read_curves()["m5-max-4bit"]  # of one Mac that has the whole model
_EXCHANGES = 2 * 32 + 1  # two in each layer, and one for rank 0's message
_ROW_MS = 1000 * 4096 * 16 / 10e9  # to send one row of 4,096 16-bit values, at 10 Gbit/s
_DELAYS_MS = (0.05, 0.3, 1.0)


def _pass_ms(delay: float, rows: int) -> float:
    return _PASS_MS / 2 * _CURVE(rows) + _EXCHANGES * (delay + rows * _ROW_MS)


def _relative(delay: float, rows: int) -> float:
    return _pass_ms(delay, rows) / _pass_ms(delay, 1)


def main(replies_path: Path, tokenizer: Path) -> None:
    replies, prior = read_replies(replies_path), load_prior(Tokenizer(tokenizer))
    table = [["ms for an exchange", "plain, tokens/s", "auto, tokens/s", "speed-up"]]
    for delay in _DELAYS_MS:
        plain_ms, curve = _pass_ms(delay, 1), partial(_relative, delay)
        scores = replay(replies, AutoDrafter, curve, pass_ms=plain_ms, prior=prior)
        gain, plain = sum(scores, Score()).figures()["modelled_speedup"], 1000 / plain_ms
        table.append([f"{delay:g}", f"{plain:.0f}", f"{plain * gain:.0f}", f"{gain:.2f}"])
    print_table(table)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
