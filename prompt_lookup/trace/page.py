"""Combine a reply's record and the files in web/ into one self-contained page."""

import json
import re
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

from prompt_lookup.core.errors import InputError, reading

# The page of every release has this text near its start.
_MARK = b"default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:"
_SCRIPTS = "trace.js", "words.js", "text.js", "tree.js", "steps.js", "overview.js", "controls.js"


def refuse_another_kind(path: Path) -> None:
    """Refuse to overwrite any file except an earlier trace page."""
    start = b""
    with (
        reading(path, "give --trace another path"),
        suppress(FileNotFoundError),
        open(path, "rb") as file,
    ):
        start = file.read(1000)
    if start and not (start.startswith(b"<!doctype html>") and _MARK in start):
        raise InputError(f"{path} exists and is not a trace page; give --trace another path")


def page(record: dict[str, Any]) -> str:
    def source(name: str) -> str:
        return (files("prompt_lookup.trace") / "web" / name).read_text("utf-8")

    parts = {
        "style": source("page.css"),
        "script": "\n".join(map(source, _SCRIPTS)),
        # "<" is escaped, so that no text from the user or the model can close the element.
        "trace": json.dumps(record, separators=(",", ":")).replace("<", "\\u003c"),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda found: parts[found[1]], source("page.html"))
