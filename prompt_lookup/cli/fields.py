"""A `--prompt` with fields, such as {review}, which each record of a batch fills in."""

import re
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from prompt_lookup.chat.messages import as_json

_FIELD = re.compile(r"""\{(\{[^{}"\n]+\})\}|\{([^{}"\n]+)\}""")  # {{text}}, or {field}
_PHRASE = re.compile(r".*[,;:|/].*|\W*")  # such as {yes, no} or {...}
_TYPO = 0.8  # a phrase that is this similar to one of a record's keys was meant to be that key


class Pattern:
    """A prompt with fields.

    Any text in braces is a field, except JSON and phrases that match no record's key.
    """

    def __init__(self, prompt: str) -> None:
        self._prompt = prompt
        self.fields = list(dict.fromkeys(name for _, name in _FIELD.findall(prompt) if name))
        self.phrases = [name for name in self.fields if _PHRASE.fullmatch(name)]

    def learn(self, keys: Collection[str]) -> None:
        """Treat each phrase that resembles one of these keys as a field, for all later records."""
        self.phrases = [x for x in self.phrases if not _resembles(x, tuple(keys))]

    def missing(self, keys: Collection[str]) -> str | None:
        """Return a field that a record with these keys cannot fill, or None.

        A record must fill at least one field.
        """
        absent = [name for name in self.fields if _key_for(name, keys) is None]
        needed = [name for name in absent if name not in self.phrases]
        if needed:
            return needed[0]
        return absent[0] if absent and absent == self.fields else None

    def filled(self, record: Mapping[str, Any]) -> str:
        """Fill all fields in one pass, so that braces in a record's text are never fields."""

        def text(found: re.Match[str]) -> str:
            if found[1] or (key := _key_for(found[2], record)) is None:
                return found[1] or found[0]
            value = record[key]
            if isinstance(value, str) or value is None:
                return value or ""
            return as_json(value)

        return _FIELD.sub(text, self._prompt)


def _key_for(field: str, keys: Collection[str]) -> str | None:
    """Return the field itself, or else the only key that differs from it in letter case."""
    if field in keys:
        return field
    alike = [key for key in keys if key.casefold() == field.casefold()]
    return alike[0] if len(alike) == 1 else None


@lru_cache(256)
def _resembles(phrase: str, keys: tuple[str, ...]) -> bool:
    return bool(get_close_matches(phrase.casefold(), [key.casefold() for key in keys], 1, _TYPO))


def listed(keys: Collection[str]) -> str:
    """Format the keys as fields, for an error message."""
    return ", ".join(f"{{{key}}}" for key in keys if key)[:300]
