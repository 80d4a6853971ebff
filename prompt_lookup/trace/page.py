"""Put a reply's record and the files of web/ together, as one page that needs nothing else."""

import json
import re
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

from prompt_lookup.core.errors import InputError, reading

# Every release's page has this near its start.
_MARK = b"default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:"
_SCRIPTS = "trace.js", "words.js", "text.js", "tree.js", "steps.js", "overview.js", "controls.js"


def refuse_another_kind(path: Path) -> None:
    """A page may take the place of an earlier page, and of no other file."""
    start = b""
    with (
        reading(path, "give --trace another path"),
        suppress(FileNotFoundError),
        open(path, "rb") as file,
    ):
        start = file.read(1000)
    if start and not (start.startswith(b"<!doctype html>") and _MARK in start):
        raise InputError(f"{path} is not a page of --trace, so it stays; give --trace another path")


def page(record: dict[str, Any]) -> str:
    def source(name: str) -> str:
        return (files("prompt_lookup.trace") / "web" / name).read_text("utf-8")

    parts = {
        "style": source("page.css"),
        "script": "\n".join(map(source, _SCRIPTS)),
        # With no "<" in it, no text of the user's or the model's can end the element.
        "trace": json.dumps(record, separators=(",", ":")).replace("<", "\\u003c"),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda found: parts[found[1]], source("page.html"))
