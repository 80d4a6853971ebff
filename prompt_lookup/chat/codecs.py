"""Wrappers for SentencePiece and Hugging Face tokenizers. Text never becomes a control token."""

import re
import uuid
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import compress
from pathlib import Path

import tokenizers
from sentencepiece import SentencePieceProcessor

Parts = Sequence[str | int]  # pieces of text, with the ids of control tokens between them


def byte_alphabet() -> list[str]:
    """Return the character that represents each byte in a byte-level vocabulary."""
    plain = [b for b in range(256) if 33 <= b <= 126 or (b >= 161 and b != 173)]
    moved = [b for b in range(256) if b not in plain]
    return [chr(b if b in plain else 256 + moved.index(b)) for b in range(256)]


def _piece_bytes(piece: str) -> bytes:
    if re.fullmatch("<0x[0-9A-F]{2}>", piece):
        return bytes.fromhex(piece[3:5])
    return piece.replace("▁", " ").encode()


def _any_of(names: Iterable[str]) -> str:
    """Return a pattern that matches any of the names, and prefers the longest."""
    return "|".join(sorted(map(re.escape, names), key=len, reverse=True)) or "(?!)"


class SentencePiece:
    def __init__(self, path: Path) -> None:
        self.model = model = SentencePieceProcessor(model_file=str(path))
        ids = list(range(model.vocab_size()))
        names = model.id_to_piece(ids)
        self.vocabulary = dict(zip(names, ids, strict=True))
        self.size = len(self.vocabulary)
        self.controls = {i: names[i] for i in compress(ids, model.is_control(ids))}

    @cached_property
    def control_names(self) -> re.Pattern[str]:
        return re.compile(f"({_any_of(self.controls.values())})")

    def encode(self, text: str) -> list[int]:
        return self.model.encode(text)

    def decode(self, ids: list[int]) -> str:
        return self.model.decode(ids)

    def token_bytes(self) -> dict[int, bytes]:
        pieces = self.vocabulary.items()
        return {i: _piece_bytes(piece) for piece, i in pieces if not self.model.is_unknown(i)}


class TokenizerJSON:
    """A Hugging Face tokenizer that parses control tokens in a template, but not in a message.

    The library is told to parse no control tokens. Each instead gets an alias that nobody can type:
    a random mark followed by its name. See `protect` and `encode_rendered`.
    """

    def __init__(self, model: tokenizers.Tokenizer) -> None:
        self._model = model
        model.no_truncation()
        model.no_padding()
        model.encode_special_tokens = True  # this option means that they are encoded as plain text
        self.vocabulary = model.get_vocab()
        self.size = max(self.vocabulary.values()) + 1
        self._added = model.get_added_tokens_decoder()
        special = {i: t for i, t in self._added.items() if t.special}
        self.controls = {i: t.content for i, t in special.items()}

        self._mark = mark = uuid.uuid4().hex
        aliases = [
            tokenizers.AddedToken(
                mark + t.content, lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized
            )
            for t in special.values()
        ]
        model.add_tokens(aliases)
        self._aliases = {model.token_to_id(mark + name): i for i, name in self.controls.items()}
        self.control_names = re.compile(f"({mark})?({_any_of(self.controls.values())})")

    def protect(self, parts: Parts) -> str:
        """Prepare a message for the template, marking control token names in it as plain text."""
        return "".join(
            self.control_names.sub(self._mark + r"\2", x)
            if isinstance(x, str)
            else self.controls[x]
            for x in parts
        )

    def encode_rendered(self, text: str) -> list[int]:
        """Encode a rendered template.

        Marked names become text, and the others become control tokens.
        """
        return self.encode(
            self.control_names.sub(lambda m: m[2] if m[1] else self._mark + m[2], text)
        )

    def encode(self, text: str, bos: bool = False) -> list[int]:
        ids = self._model.encode(text, add_special_tokens=False).ids
        return (self._opening if bos else []) + [self._aliases.get(i, i) for i in ids]

    @cached_property
    def _opening(self) -> list[int]:
        """Return the tokens that precede every text.

        A trailing EOS is left out, as it would end the prompt.
        """
        sample = self._model.encode("a", add_special_tokens=True)
        return sample.ids[: [*sample.special_tokens_mask, 0].index(0)]

    def decode(self, ids: list[int]) -> str:
        return self._model.decode(ids)

    def token_bytes(self) -> dict[int, bytes]:
        byte_of = {letter: b for b, letter in enumerate(byte_alphabet())}
        byte_level = self._model.decoder.decode(["a", "Ġ", "b"]) == "a b"

        def spell(token: str, i: int) -> bytes:
            if i in self._added or (byte_level and not set(token) <= byte_of.keys()):
                return token.encode()
            return bytes(map(byte_of.__getitem__, token)) if byte_level else _piece_bytes(token)

        return {i: spell(token, i) for token, i in self.vocabulary.items()}
