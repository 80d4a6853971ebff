"""A `--prompt` with fields, such as {review}, which each record of a batch fills in."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from prompt_lookup.chat.messages import as_json

_FIELD = re.compile(r"""\{(\{[^{}"\n]+\})\}|\{([^{}"\n]+)\}""")  # {{text}}, or {field}
_PLAIN_NAME = re.compile(r"\w[\w .-]*")


class Pattern:
    """Braces that hold anything but a plain name or a record's own key stay, as JSON's do."""

    def __init__(self, prompt: str) -> None:
        self._prompt = prompt
        self.fields = list(dict.fromkeys(name for _, name in _FIELD.findall(prompt) if name))

    def missing(self, keys: Collection[str]) -> str | None:
        """A field that a record with these keys cannot fill in. It must fill in at least one."""
        absent = [name for name in self.fields if name not in keys]
        needed = [name for name in absent if _PLAIN_NAME.fullmatch(name)]
        if needed:
            return needed[0]
        return absent[0] if absent and absent == self.fields else None

    def filled(self, record: Mapping[str, Any]) -> str:
        """In one pass, so that braces in a record's text are never taken for fields."""

        def text(found: re.Match[str]) -> str:
            if found[1] or found[2] not in record:
                return found[1] or found[0]
            value = record[found[2]]
            if isinstance(value, str) or value is None:
                return value or ""
            return as_json(value)

        return _FIELD.sub(text, self._prompt)


def listed(keys: Collection[str]) -> str:
    """For a message."""
    return ", ".join(f"{{{key}}}" for key in keys if key)[:300]
