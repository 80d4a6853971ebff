"""Prompt lookup decoding in its simplest form: python examples/minimal.py "PROMPT" [MODEL]"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # so that it runs from a checkout

import prompt_lookup


def lookup(text: list[int], n_draft: int = 10) -> list[int]:
    """Find the text's last few tokens earlier in it, and guess that the same ones follow again."""
    for n in (3, 2, 1):
        for place in range(n, len(text)):
            if text[place - n : place] == text[-n:]:
                return text[place : place + n_draft]
    return []


def generate(model: Any, prompt: list[int], max_tokens: int = 200) -> Iterator[list[int]]:
    """Yield the tokens of each forward pass: the guesses that were right, and one token more."""
    text = list(prompt)
    end = min(len(prompt) + max_tokens, model.args.max_position_embeddings)

    # Between passes, the KV cache holds the whole text except its last token.
    cache = model.make_cache()
    if len(text) > 1:
        model(text[:-1], cache, last_only=True)
        cache.keep(range(len(text) - 1))

    while len(text) < end:
        # 1. Draft. Leave room for the token that the model adds itself.
        room = end - len(text) - 1
        draft = lookup(text)[:room]

        # 2. Verify. One pass gives the model's pick after the last token and after each guess.
        logits = model([text[-1], *draft], cache)
        picks = logits.argmax(axis=-1).tolist()

        # 3. Accept the guesses up to the first one that differs from the model's pick.
        n = 0
        while n < len(draft) and draft[n] == picks[n] and picks[n] not in model.eos_ids:
            n += 1
        tokens = picks[: n + 1]

        # 4. Rewind. The later rows followed a wrong guess, so the cache must drop them.
        cache.keep(range(n + 1))

        text += tokens
        yield tokens
        if text[-1] in model.eos_ids:
            return


def show(text: str, was_guessed: bool) -> None:
    """Print a piece of the reply. On a terminal, an accepted guess is green."""
    if sys.stdout.isatty():
        text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text)  # hide control characters
        if was_guessed:
            text = f"\x1b[32m{text}\x1b[0m"
    print(text, end="", flush=True)


def main(question: str, model_name: str | None = None) -> None:
    model, tokenizer = prompt_lookup.load(model_name)
    prompt = tokenizer.encode_chat(question)

    reply = []
    printed = ""
    passes = 0
    for tokens in generate(model, prompt):
        passes += 1
        for i, token in enumerate(tokens):
            reply.append(token)
            # A token may end inside a character, which decodes as U+FFFD until the rest arrives.
            text = tokenizer.decode(reply).rstrip("\ufffd")
            show(text[len(printed) :], was_guessed=i < len(tokens) - 1)
            printed = text

    remainder = tokenizer.decode(reply)[len(printed) :]
    show(remainder + "\n", was_guessed=False)
    print(f"{len(reply) / max(passes, 1):.2f} tokens per pass", file=sys.stderr)


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit('usage: python examples/minimal.py "PROMPT" [MODEL]')
    try:
        main(*sys.argv[1:])
    except prompt_lookup.InputError as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}; run: pip install -r requirements.txt")
