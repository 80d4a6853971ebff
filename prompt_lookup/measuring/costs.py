"""Measure the time of a pass of 1 to 32 rows on this machine."""

import time
from collections.abc import Iterator, Sequence
from itertools import islice, product

import numpy as np

from prompt_lookup.core.errors import InputError
from prompt_lookup.core.target import Target
from prompt_lookup.decoder import Draft, Step
from prompt_lookup.drafters.budget import KERNEL_BANDS, MAX_GUESSES
from prompt_lookup.drafters.feedback import LIKELIEST
from prompt_lookup.extensions.decoder import ExtendedDecoder
from prompt_lookup.extensions.generation import OverlappingDrafter
from prompt_lookup.system.machine import has_gpu

ROOM = 4 * MAX_GUESSES  # the context that one round needs beyond its prompt


class _Filler(OverlappingDrafter):
    """Drafts `n_guesses` filler tokens, as a chain or as a chain whose last guess is a fork."""

    shape = "tree"
    n_guesses = 0

    def propose(self) -> Draft:
        n = self.n_guesses
        return Draft(list(range(n)), [*range(n - 1), 0][:n] if self.shape == "tree" else [])


def warm_up(model: Target, prompt: Sequence[int]) -> None:
    """Run a pass with each GPU kernel, so that no timed reply waits for one to be built."""
    if not has_gpu():
        return
    filler = _Filler()
    filler.n_likeliest = LIKELIEST
    decoder = ExtendedDecoder(model, filler)
    for n_guesses, shape in product(KERNEL_BANDS, ("chain", "tree")):
        filler.n_guesses = n_guesses
        filler.shape = shape
        list(islice(decoder.steps(prompt), 2))  # the prompt's pass, and one with the draft


def time_passes(
    model: Target, context: int, shapes: Sequence[str] = ("tree",)
) -> Iterator[np.ndarray]:
    """Time whole passes of the real loop. Yield one (shapes, 32) array of seconds per round.

    Each round runs all sizes and shapes in a random order. The first round is a warm-up.
    """
    if (most := model.args.max_position_embeddings - ROOM) < context:
        raise InputError(f"the model's context is too short; give --context {most} or less")
    rng = np.random.default_rng(0)
    drafter = _Filler()
    prompt = rng.integers(model.args.vocab_size, size=context).tolist()
    decoder = ExtendedDecoder(model, drafter)
    steps: Iterator[Step] = iter(())
    while True:
        seconds = np.zeros((len(shapes), 1 + MAX_GUESSES))
        for shape, n in rng.permutation(list(np.ndindex(seconds.shape))).tolist():
            drafter.shape = shapes[shape]
            drafter.n_guesses = n
            while not seconds[shape, n]:
                began = time.perf_counter()
                step = next(steps, None)
                if step and len(step.draft.tokens) == n:
                    seconds[shape, n] = time.perf_counter() - began
                else:  # the reply has not begun or has no room left, so start another
                    prompt[-1] = int(rng.integers(model.args.vocab_size))
                    next(steps := decoder.steps(prompt, max_tokens=ROOM))
        yield seconds


def as_curve(values: np.ndarray) -> dict[int, float]:
    """Return the costs by number of rows, in the format of `bench.py replay --cost-curves`."""
    return dict(enumerate(values.tolist(), 1))
