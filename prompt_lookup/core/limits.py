"""What a drafter is told about the next pass."""

import sys
from dataclasses import dataclass

from prompt_lookup.core.sampling import GrammarState, Sampler


@dataclass(frozen=True)
class Limits:
    """What the next pass can verify. Guesses outside these limits are wasted."""

    depth: int = sys.maxsize  # the most guesses on one path, set by the room left in the reply
    trees: bool = True  # if false, the guesses must form one chain
    vocab_size: int = sys.maxsize
    grammar_state: GrammarState | None = None
    sampler: Sampler = Sampler()  # the reply's sampler, which a draft model imitates
