"""Checks and repairs of a request's bytes before parsing. All of them take linear time."""

import re

import numpy as np

from prompt_lookup.core.errors import ContextFullError
from prompt_lookup.server.bodies import Refusal

# Each parsed object takes about a kilobyte, so 32 MB of small objects would take gigabytes.
_MOST_CONTAINERS = 50_000
_MOST_VALUES = 1_000_000
_HIGH = rb"\\u[dD][89abAB][0-9a-fA-F]{2}"
_LOW = rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_HALF_A_PAIR = re.compile(rb"%s(?!%s)|%s(?<!%s%s)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))
_ASIDE = b"\0\0"  # stands for an escaped backslash; valid JSON has no such byte


def check_size(body: bytes, context: int) -> None:
    if len(body) <= _MOST_CONTAINERS:
        return
    text = np.frombuffer(body.replace(b"\\\\", _ASIDE).replace(b'\\"', _ASIDE), np.uint8)
    outside_strings = text[~np.logical_xor.accumulate(text == ord('"'))].tobytes()
    n_containers = outside_strings.count(b"{") + outside_strings.count(b"[")
    if n_containers > _MOST_CONTAINERS or outside_strings.count(b",") > _MOST_VALUES:
        if (n_messages := body.count(b'"role"')) >= context:
            raise ContextFullError(f"over {n_messages:,}", context)
        most = f"{_MOST_CONTAINERS:,} objects and lists, or {_MOST_VALUES:,} values"
        raise Refusal(f"the body has over {most}; send less", status=413)


def with_whole_characters(body: bytes) -> bytes:
    """Replace each lone surrogate with U+FFFD.

    JavaScript leaves one when it cuts an emoji in half.
    """
    if b"\0" in body or not (b"\\ud" in body or b"\\uD" in body):
        return body
    repaired = _HALF_A_PAIR.sub(rb"\\ufffd", body.replace(b"\\\\", _ASIDE))
    return repaired.replace(_ASIDE, b"\\\\")
