"""Put a reply's record and the files of web/ together, as one page that needs nothing else."""

import json
import re
from importlib.resources import files
from typing import Any

_SCRIPTS = "trace.js", "text.js", "tree.js", "steps.js", "overview.js", "controls.js"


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
