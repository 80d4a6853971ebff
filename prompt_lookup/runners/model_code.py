"""Is model.py still the code that our stand-ins for its parts were tested against?

The CPU kernels replace its layers and its cache, and would hide any change that a reader makes
there. So they are used only while the code is the same. Comments, docstrings and layout may differ.
"""

import ast
import hashlib
from functools import cache
from pathlib import Path

from prompt_lookup import model
from prompt_lookup.core import rope

# After a change on purpose, tests/core/test_changing_the_core.py says what to put here.
TESTED = {"model.py": "f34aa2ddba9d5aa2", "rope.py": "ddef6d375328cb4a"}
_FILES = {"model.py": Path(model.__file__), "rope.py": Path(rope.__file__)}


@cache
def digests() -> dict[str, str]:
    """A compiled file with no source cannot be compared, so it counts as changed."""
    return {
        name: digest_of(file.read_bytes()) if has_source(name) else _hash(file.read_bytes())
        for name, file in _FILES.items()
    }


def has_source(name: str) -> bool:
    return _FILES[name].suffix == ".py"


def changed_files() -> list[str]:
    return [name for name, digest in digests().items() if digest != TESTED[name]]


def digest_of(source: str | bytes) -> str:
    return _hash(repr(_plain(ast.parse(source))).encode())


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _plain(tree: object) -> object:
    """A syntax tree as lists, the same in every version of Python, which `ast.dump` is not."""
    if isinstance(tree, list):
        return [_plain(node) for node in tree if not _is_docstring(node)]
    if not isinstance(tree, ast.AST):
        return tree
    # Newer versions add fields, which are empty for code that does not use them.
    fields = [(name, value) for name, value in ast.iter_fields(tree) if value not in (None, [])]
    return [type(tree).__name__, [(name, _plain(value)) for name, value in fields]]


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
