"""Build fill-in-the-middle prompts, for code completion in an editor."""

import re
from collections.abc import Sequence

from prompt_lookup.chat.codecs import TokenizerJSON
from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.core.errors import InputError

_MIDDLES = ("<|fim_middle|>", "<fim_middle>")
_BETWEEN_FILES = ["<|file_sep|>", "<file_sep>", "<|file_separator|>"]


def _bos(tokenizer: Tokenizer) -> list[int]:
    """Return the tokens that begin each of this model's prompts. There may be none."""
    return tokenizer.encode("")[:1]


def with_control_tokens(tokenizer: Tokenizer, text: str) -> list[int]:
    """Encode a prompt that the client has formatted, so that control token names become tokens."""
    if isinstance(codec := tokenizer.codec, TokenizerJSON):
        ids = codec.encode_rendered(text)
    else:
        ids = []
        for i, part in enumerate(codec.control_names.split(text)):
            ids += [tokenizer.vocabulary[part]] if i % 2 else codec.encode(part)
    bos = _bos(tokenizer)
    return ids if ids[:1] == bos else bos + ids


def encode_infill(tokenizer: Tokenizer, prefix: str, suffix: str) -> tuple[list[int], list[str]]:
    """Return a prompt for the text between a prefix and a suffix, and its end markers."""
    known = tokenizer.vocabulary
    if "[PREFIX]" in known and "[SUFFIX]" in known:
        # SentencePiece adds a space before a text. A dummy first character absorbs that space.
        after = tokenizer.encode("☺" + suffix, bos=False)[2:]
        before = tokenizer.encode(prefix, bos=False)
        return [known["<s>"], known["[SUFFIX]"], *after, known["[PREFIX]"], *before], []
    for form in ("<|{}|>", "<{}>"):
        names = [form.format(f"fim_{part}") for part in ("prefix", "suffix", "middle")]
        if all(name in known for name in names):
            ends = [form.format(x) for x in ("fim_pad", "endoftext", "repo_name")] + _BETWEEN_FILES
            # These markers may be ordinary tokens, so split any that occur in the text to keep them
            # as text.
            cut = "|".join(f"(?<=<)(?={re.escape(name[1:])})" for name in names + ends)
            ids = _bos(tokenizer)
            for name, text in zip(names, (prefix, suffix, ""), strict=True):
                parts = (tokenizer.encode(part, bos=False) for part in re.split(cut, text))
                ids += [known[name], *(token for part in parts for token in part)]
            return ids, [name for name in names + ends if name in known]
    raise InputError("this model has no tokens to fill in the middle; leave it out")


def infill_ends(tokenizer: Tokenizer, ids: Sequence[int]) -> list[str]:
    """Return the markers that may end the reply, if this is a fill-in-the-middle prompt."""
    asks = any(tokenizer.vocabulary.get(name) in ids for name in _MIDDLES)
    return encode_infill(tokenizer, "", "")[1] if asks else []


def after_snippets(
    tokenizer: Tokenizer, ids: list[int], snippets: Sequence[tuple[str, str]], room: int
) -> tuple[list[int], int]:
    """Prepend as many of the last (name, text) snippets as fit `room`. Return the ids and the
    count.

    The snippets come first, so that their part of the KV cache stays valid after a keystroke.
    """
    known = tokenizer.vocabulary
    between = [known[name] for name in _BETWEEN_FILES if name in known][:1]
    kept: list[list[int]] = []
    for name, text in reversed(snippets):
        encoded = list(between)
        for stretch in tokenizer.stretches(f"{name}\n{text}\n"):
            encoded += stretch
            if len(encoded) > room:
                break
        if (room := room - len(encoded)) < 0:
            break
        kept.append(encoded)
    before = [token for encoded in reversed(kept) for token in encoded]
    if before and between:
        before += [*between, *tokenizer.encode("\n", bos=False)]
    start = len(_bos(tokenizer))
    return [*ids[:start], *before, *ids[start:]], len(kept)
