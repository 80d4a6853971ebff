"""Prompt lookup decoding, whole: python examples/minimal.py "PROMPT" [MODEL]"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # so that it runs from a checkout
import prompt_lookup  # noqa: E402


def lookup(text: list[int], n_draft: int = 10) -> list[int]:
    """Find the text's last few tokens earlier in it, and guess that the same ones follow again."""
    for n in (3, 2, 1):
        for place in range(n, len(text)):
            if text[place - n : place] == text[-n:]:
                return text[place : place + n_draft]
    return []


def generate(model: Any, prompt: list[int], max_tokens: int = 200) -> Iterator[list[int]]:
    """Yield the tokens of each pass: the guesses that were right, and one token more."""
    end = min(len(prompt) + max_tokens, model.args.max_position_embeddings)
    text, cache = list(prompt), model.make_cache()
    if len(text) > 1:  # the cache always holds the whole text but its last token
        model(text[:-1], cache, last_only=True)
        cache.keep(range(len(text) - 1))
    while len(text) < end:
        draft = lookup(text)[: end - len(text) - 1]  # 1. Draft.
        picks = model([text[-1], *draft], cache).argmax(axis=-1).tolist()  # 2. Verify, in one pass.
        n = 0  # 3. Accept each guess that the model itself picked after the row before it.
        while n < len(draft) and draft[n] == picks[n] and picks[n] not in model.eos_ids:
            n += 1
        cache.keep(range(n + 1))  # 4. Rewind: the later rows followed a wrong guess.
        text += picks[: n + 1]
        yield picks[: n + 1]
        if text[-1] in model.eos_ids:
            return


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit('usage: python examples/minimal.py "PROMPT" [MODEL]')
    try:
        model, tokenizer = prompt_lookup.load(sys.argv[2] if len(sys.argv) == 3 else None)
        prompt = tokenizer.encode_chat(sys.argv[1])
    except (ValueError, ImportError) as error:
        remedy = "; run: pip install -r requirements.txt" if isinstance(error, ImportError) else ""
        sys.exit(f"error: {error}{remedy}")
    reply, shown, passes = [], "", 0
    for passes, tokens in enumerate(generate(model, prompt), 1):  # noqa: B007
        for i, token in enumerate(tokens, 1):
            reply.append(token)
            new = tokenizer.decode(reply).rstrip("\ufffd")[len(shown) :]  # whole characters only
            shown, color = shown + new, 32 if i < len(tokens) else 0  # green for a kept guess
            safe = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", new)  # a terminal obeys these
            print(f"\x1b[{color}m{safe}\x1b[0m" if sys.stdout.isatty() else new, end="", flush=True)
    print(tokenizer.decode(reply)[len(shown) :], flush=True)
    print(f"{len(reply) / max(passes, 1):.2f} tokens per pass", file=sys.stderr)
