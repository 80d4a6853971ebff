"""The keys of a line of a batch, in our own format and in OpenAI's."""

from collections.abc import Collection, Mapping
from typing import Any

from prompt_lookup.core.errors import InputError
from prompt_lookup.engine.query import KEYS

LABELS = ("id", "custom_id", "metadata")  # these are copied to the result
LINE_KEYS = (*LABELS, "model", *KEYS)
OPENAI_LINE_KEYS = (*LABELS, "method", "url", "body")


def is_request(line: Mapping[str, Any]) -> bool:
    """Return True for a request in either format, and False for a record that shares a key."""
    if isinstance(line.get("body"), Mapping):
        return line.keys() <= {*OPENAI_LINE_KEYS}
    return bool(line.keys() & {"prompt", "messages"}) and line.keys() <= {*LINE_KEYS}


def check_keys(settings: Mapping[str, Any], known: Collection[str]) -> None:
    if unknown := [key for key in settings if key not in known]:
        raise InputError(f"there is no setting {unknown[0]!r:.40}; use {', '.join(known)}")
