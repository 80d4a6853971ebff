"""Have a model write text for the prior: python -m scripts.write_corpus --seed 0 >> replies.jsonl

Each line of the output is one reply to a request made of a task and a subject from
corpus_requests.toml. scripts/pack_corpus.py turns such files into the corpus that ships.

The decoder works on one text, and this job is thousands of them. So here each row of a pass is
a text of its own, with its own cache. It uses the CPU kernels, with the model in 4 bits.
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
import numpy as np
import tomllib

from prompt_lookup.cpu.leaves import accelerate
from prompt_lookup.loading.checkpoint import read_model
from prompt_lookup.loading.hub import locate
from prompt_lookup.tokenizing.tokenizer import Tokenizer

SLOTS, LENGTH = 32, 240  # texts at once, and tokens in each, the request included
TEMPERATURE, MIN_P = 0.7, 0.1


def requests(seed: int) -> Iterator[str]:
    """Tasks with each {blank} filled from the list of that name."""
    lists = tomllib.loads(Path(__file__).with_name("corpus_requests.toml").read_text("utf-8"))
    choices = {name: re.split(r"\s*[|\n]\s*", text.strip()) for name, text in lists.items()}
    rng = random.Random(seed)
    choices["n"] = [str(n) for n in range(2, 60)]
    while True:
        yield re.sub(r"{(\w+)}", lambda m: rng.choice(choices[m[1]]), rng.choice(choices["tasks"]))


class Batch:
    """Stands in for the model's cache and its attention, and gives each row its own."""

    offset = 0

    def __init__(self, model: Any) -> None:
        self._model, self._attend = model, model.layers[0].self_attn.attend
        self._plan, model.make_mask = model.make_mask, self._plans
        self.caches = [model.make_cache() for _ in range(SLOTS)]
        for layer in model.layers:
            layer.self_attn.attend = self._attend_each

    def step(self, tokens: list[int]) -> np.ndarray:
        logits = self._model(tokens, self, np.array([cache.offset for cache in self.caches]))
        for cache in self.caches:
            cache.keep([0])
        return logits

    def _plans(self, _: int, positions: np.ndarray, *__: Any) -> list[np.ndarray]:
        return [self._plan(at, np.array([at]), np.ones((1, 1), bool), None) for at in positions]

    def update(self, layer: int, keys: np.ndarray, values: np.ndarray) -> Any:
        rows = zip(self.caches, keys[:, None], values[:, None], strict=True)
        return zip(*(cache.update(layer, k, v) for cache, k, v in rows), strict=True)

    def _attend_each(self, queries: np.ndarray, *each: Any) -> np.ndarray:
        return np.concatenate(list(map(self._attend, queries[:, None], *each)))


def write(name: str, seed: int) -> Iterator[tuple[str, str, int]]:
    """Yield a request, its reply and the reply's length in tokens, without end."""
    folder, rng, asked = locate(name), np.random.default_rng(seed), requests(seed)
    tokenizer, (model, _) = Tokenizer(folder), read_model(folder)
    nn.quantize(model, group_size=32, bits=4)
    accelerate(model)
    batch = Batch(model)

    def begin() -> tuple[str, list[int], list[int]]:
        ids = tokenizer.encode_chat(request := next(asked), system="-")
        return request, ids[ids.index(ids[0], 1) :], []  # without the system turn, to save time

    texts = [begin() for _ in range(SLOTS)]
    while True:
        slots = list(zip(texts, batch.caches, strict=True))
        logits = batch.step([(ids + reply)[cache.offset] for (_, ids, reply), cache in slots])
        for slot, ((request, ids, reply), cache) in enumerate(slots):
            if cache.offset < len(ids):
                continue
            scores = (logits[slot] - logits[slot].max()) / TEMPERATURE
            likely = np.flatnonzero(scores > np.log(MIN_P))
            token = int(likely[(scores[likely] + rng.gumbel(size=len(likely))).argmax()])
            if token == tokenizer.eos_id or cache.offset == LENGTH:
                yield request, tokenizer.decode(reply), len(reply)
                texts[slot] = begin()
                cache.truncate(0)
            else:
                reply.append(token)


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
