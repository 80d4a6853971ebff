"""The recipes of docs/change-it.md, and a copy of the project to apply one to."""

import re
import shutil
from pathlib import Path

ROOT = Path(__file__).parents[2]
_SECTIONS = re.split(r"^## ", (ROOT / "docs/change-it.md").read_text("utf-8"), flags=re.M)
RECIPES = dict(section.split("\n", 1) for section in _SECTIONS[1:])


def copy_project(folder, symlinks=True):
    for path in [*ROOT.glob("*.py"), ROOT / "pyproject.toml"]:
        shutil.copy(path, folder)
    for name in ("prompt_lookup", "examples", "tests/support"):
        shutil.copytree(ROOT / name, folder / name, symlinks=symlinks)


def replace_once(path, old, new):
    source = path.read_text("utf-8")
    assert source.count(old) == 1, old
    path.write_text(source.replace(old, new), "utf-8")


def apply(recipe, folder):
    """Each diff is for the file that was last named, as in "In `model.py`"."""
    name = None
    for named, diff in re.findall(r"[Ii]n `([\w/]+\.py)`|^```diff\n(.*?)^```", recipe, re.M | re.S):
        name = named or name
        if lines := diff.splitlines(keepends=True):
            old, new = ("".join(x[1:] for x in lines if x[0] != sign) for sign in "+-")
            replace_once(folder / name, old, new)


def command_of(recipe):
    return re.search(r"^python .*", recipe, re.M)[0]
