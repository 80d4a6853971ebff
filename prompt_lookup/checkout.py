"""In a checkout, import main.py, decoder.py, model.py and convert.py from the top-level folder.

The package has symbolic links to those files, for type checkers and for the build. Importing
through a link would hide the real path from a debugger, and a copy that followed the links would
ignore edits to the top-level files. Each file is also loaded only once, so `import decoder` and
`import prompt_lookup.decoder` give the same classes.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import spec_from_file_location, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any

TOP_LEVEL = ("main", "decoder", "model", "convert")
_ROOT = Path(__file__).resolve().parent.parent


def use_top_level_files() -> None:
    """An installed package is skipped, because unrelated files beside it may have these names."""
    decoder = _ROOT / "decoder.py"
    if decoder.is_file() and b"class PromptLookupDecoder" in decoder.read_bytes():
        sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        stem = name.removeprefix("prompt_lookup.")
        if stem not in TOP_LEVEL or not (file := _ROOT / f"{stem}.py").is_file():
            return None
        if name == stem and not _is_for(PathFinder.find_spec(name), file):
            return None  # the program is importing its own file of this name
        twin = sys.modules.get(f"prompt_lookup.{stem}" if name == stem else stem)
        if twin and not target and _is_for(twin.__spec__, file):
            alias: Any = _Alias(twin)
            return spec_from_loader(name, alias)
        return spec_from_file_location(name, file)


class _Alias:
    """A loader that gives a second name to a module that is already imported."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def create_module(self, spec: ModuleSpec) -> None:
        """Let Python create a placeholder, which `exec_module` replaces."""

    def exec_module(self, placeholder: ModuleType) -> None:
        sys.modules[placeholder.__name__] = self._module


def _is_for(spec: ModuleSpec | None, file: Path) -> bool:
    return bool(spec and spec.origin and Path(spec.origin).resolve() == file.resolve())
