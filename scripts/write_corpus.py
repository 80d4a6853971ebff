"""Have a model write text for the prior: python -m scripts.write_corpus --seed 0 >> replies.jsonl

Each line of the output is one reply to a request made of a task and a subject from
corpus_requests.toml. scripts/pack_corpus.py turns such files into the corpus that ships.

It uses the CPU kernels, with the model in 4 bits.
"""

import argparse
import json
import random
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mlx.nn as nn
import tomllib

from prompt_lookup import Drafter, generate_many
from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.loading.checkpoint import eos_ids, read_model
from prompt_lookup.loading.hub import locate
from prompt_lookup.runners.cpu.leaves import accelerate

PARALLEL = 32
SETTINGS: dict[str, Any] = {"max_tokens": 220, "temp": 0.7, "min_p": 0.1}


def requests(seed: int) -> Iterator[str]:
    """Yield tasks with each {blank} filled from the list of that name."""
    lists = tomllib.loads(Path(__file__).with_name("corpus_requests.toml").read_text("utf-8"))
    choices = {name: re.split(r"\s*[|\n]\s*", text.strip()) for name, text in lists.items()}
    rng = random.Random(seed)
    choices["n"] = [str(n) for n in range(2, 60)]
    while True:
        yield re.sub(r"{(\w+)}", lambda m: rng.choice(choices[m[1]]), rng.choice(choices["tasks"]))


def write(name: str, seed: int) -> Iterator[tuple[str, str, int]]:
    """Yield a request, its reply and the reply's length in tokens, without end."""
    folder = locate(name)
    rng = random.Random(seed)
    tokenizer = Tokenizer(folder)
    (model, _) = read_model(folder)
    nn.quantize(model, group_size=32, bits=4)
    accelerate(model)
    model.eos_ids = eos_ids(folder, tokenizer)
    asked = ({"id": text, "prompt": text, "seed": rng.randrange(10**9)} for text in requests(seed))
    # There are no drafts: with this many replies in a pass, no row is cheap.
    for result in generate_many(model, tokenizer, asked, PARALLEL, Drafter, **SETTINGS):
        yield result["id"], result["text"], len(result["tokens"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--replies", type=int, default=1000, help="how many to write")
    args = parser.parse_args()
    written = write(args.model, args.seed)
    for _, (request, reply, tokens) in zip(range(args.replies), written, strict=False):
        record = {"model": args.model, "seed": args.seed, "request": request, "reply": reply}
        sys.stdout.write(json.dumps(record | {"tokens": tokens}) + "\n")
        sys.stdout.flush()


if __name__ == "__main__":
    main()
