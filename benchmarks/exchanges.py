"""Count how often the ranks wait for one another. Start it with mlx.launch, and main.py's flags:

    mlx.launch -n 2 -- python -m benchmarks.exchanges --model MODEL

It answers the three short tasks of `--report`, plainly and with seven guesses.
"""

import sys
from unittest.mock import patch

import mlx.core as mx

import prompt_lookup as pl
from prompt_lookup.cli import flags, ranks
from prompt_lookup.cli.command import run_command
from prompt_lookup.cli.tables import print_table
from prompt_lookup.measuring.tasks import TASKS


def _count(decoder: pl.PromptLookupDecoder, prompt: list[int], limit: int) -> tuple[float, ...]:
    """Exchanges for a pass and for a token, after the prompt has been read."""
    steps = decoder.steps(prompt, limit)
    next(steps)
    with patch.object(mx.distributed, "all_sum", wraps=mx.distributed.all_sum) as all_sum:
        kept = [len(step.tokens) for step in steps]
    return all_sum.call_count / len(kept), all_sum.call_count / sum(kept)


def _measure() -> None:
    settings = flags.parse(["--distributed", "--prompt", "unused", "-m", "24", *sys.argv[1:]])
    ranks.join(settings)
    model, tokenizer = ranks.load(settings)
    table = [["", "for a pass", "for a token, plain", "for a token, with drafts"]]
    for category, text in TASKS.items():
        drafters = pl.Drafter(), pl.AutoDrafter(7, prior=pl.load_prior(tokenizer))
        prompt, limit = tokenizer.encode_chat(text), settings.token_limit
        plain, drafted = (_count(pl.PromptLookupDecoder(model, d), prompt, limit) for d in drafters)
        table.append([category, *(f"{n:.1f}" for n in (drafted[0], plain[1], drafted[1]))])
    print_table(table)


if __name__ == "__main__":
    run_command(_measure)
