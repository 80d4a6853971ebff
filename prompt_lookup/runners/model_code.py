"""Detect whether model.py still is the code that the CPU kernels were tested against.

The CPU kernels replace its layers and its cache, so they would hide any change that a reader makes
there. They are therefore used only while the code is unchanged. Comments, docstrings and layout may
differ.
"""

import ast
import hashlib
from functools import cache
from pathlib import Path

from prompt_lookup import model
from prompt_lookup.core import rope

# After an intended change, tests/core/test_changing_the_core.py prints the new digests.
TESTED = {"model.py": "f34aa2ddba9d5aa2", "rope.py": "ddef6d375328cb4a"}
_FILES = {"model.py": Path(model.__file__), "rope.py": Path(rope.__file__)}


@cache
def digests() -> dict[str, str]:
    """Return the digest of each file. A compiled file without its source counts as changed."""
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
    """Return a syntax tree as nested lists.

    Unlike `ast.dump`, this is the same in every Python version.
    """
    if isinstance(tree, list):
        return [_plain(node) for node in tree if not _is_docstring(node)]
    if not isinstance(tree, ast.AST):
        return tree
    # Newer versions add fields, which are empty for code that does not use them.
    fields = [(name, value) for name, value in ast.iter_fields(tree) if value not in (None, [])]
    return [type(tree).__name__, [(name, _plain(value)) for name, value in fields]]


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
