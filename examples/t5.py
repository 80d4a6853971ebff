"""A model of your own, behind `Target`: python examples/t5.py "summarize: TEXT" [MODEL]

T5 is an encoder-decoder, and this one runs in PyTorch, so it is as unlike model.py as can be. The
decoder needs only what is below. It needs: pip install torch "transformers>=5.27"
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # so that it runs from a checkout
try:
    import numpy as np
    import torch
    from transformers import AutoTokenizer, T5ForConditionalGeneration, logging

    from prompt_lookup import Drafter, PromptLookup, PromptLookupDecoder, Target
except ImportError as error:
    sys.exit(f"error: {error}; run: pip install -r requirements.txt torch transformers")

CONTEXT = 512  # tokens that T5 was trained on, in the input and in the reply


class T5Cache:
    """The keys and values of the reply so far. A pass adds rows, which count once they are kept."""

    nbytes = 0  # only a server asks, to bound its memory

    def __init__(self) -> None:
        self.offset = 0  # the number of kept rows
        self.past: Any = None  # transformers' own cache, which may hold more rows than that

    def reserve(self, length: int) -> None:
        """A hint that a prompt of this length is coming. It may be ignored."""

    def keep(self, rows: Sequence[int]) -> None:
        """Keep the rows. Without trees, they are always the first rows of the pass."""
        self.offset += len(rows)

    def truncate(self, length: int) -> None:
        self.offset = length

    def drop_the_rest(self) -> None:
        if self.past and (extra := self.past.get_seq_length() - self.offset):
            self.past.crop(-extra)


class T5:
    """T5's decoder for one input.

    The input is encoded once, and every pass attends to the result.
    """

    prefill_step = CONTEXT  # the most rows of a prompt in one pass
    takes_drafts = True  # its cache can drop a rejected row
    takes_trees = False  # it ignores `positions` and `mask`, so each draft is cut to one chain

    def __init__(self, model: Any, source: list[int]) -> None:
        config = model.config
        self.args = SimpleNamespace(vocab_size=config.vocab_size, max_position_embeddings=CONTEXT)
        self.eos_ids = frozenset([config.eos_token_id])
        self.model = model
        with torch.no_grad():
            self.encoded = model.encoder(torch.tensor([source]))

    def make_cache(self) -> T5Cache:
        return T5Cache()

    def __call__(
        self,
        tokens: Sequence[int],
        cache: T5Cache,
        positions: np.ndarray | None = None,
        mask: np.ndarray | None = None,
        last_only: bool = False,
    ) -> np.ndarray:
        """Run one pass. Return the logits after each row, or only after the last row."""
        cache.drop_the_rest()
        with torch.no_grad():
            output = self.model(
                encoder_outputs=self.encoded,
                decoder_input_ids=torch.tensor([tokens]),
                cache=cache.past,
                use_cache=True,
            )
        cache.past = output.cache
        logits = output.logits[0].float().numpy()
        return logits[-1:] if last_only else logits


def main(text: str, name: str = "google/flan-t5-small") -> None:
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = T5ForConditionalGeneration.from_pretrained(name)
    except (OSError, ValueError):
        sys.exit(f"error: cannot load {name}; check the network, and name a T5 model")
    source = tokenizer(text).input_ids
    if len(source) > CONTEXT:
        sys.exit(f"error: the text has {len(source)} tokens; shorten it to {CONTEXT}")
    target: Target = T5(model, source)

    # The decoder's prompt is only a start token. The text to copy from is the encoder's input.
    prompt = [model.config.decoder_start_token_id]
    lookup = PromptLookup(short_tail=True)
    lookup.add_source(source)
    for label, drafter in [("plain", Drafter()), ("lookup", lookup)]:
        steps = list(PromptLookupDecoder(target, drafter).steps(prompt, max_tokens=100))
        tokens = [token for step in steps for token in step.tokens]
        reply = tokenizer.decode(tokens, skip_special_tokens=True)
        print(f"{label}: {len(tokens)} tokens in {len(steps)} passes: {reply!r}")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit('usage: python examples/t5.py "summarize: TEXT" [MODEL]')
    main(*sys.argv[1:])
