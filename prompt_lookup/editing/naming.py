"""Whether the names and values that an instruction spells out have come out so."""

import re
from collections import Counter
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import chain

from prompt_lookup.editing.lines import Alignment, tokens_of
from prompt_lookup.editing.losses import is_named
from prompt_lookup.editing.outline import Outline, declared

_MOST_TOKENS = 5000  # in the changed lines; more are a rewrite, and no rename


def renames_in(before: Outline, after: Outline) -> dict[str, str]:
    """Each word that another has replaced, and that is gone from the changed lines."""
    was: list[str] = []
    now: list[str] = []
    for kind, i, i_end, j, j_end in Alignment(before.code, after.code).get_opcodes():
        if kind != "equal":
            was += tokens_of("\n".join(before.code[i:i_end]))
            now += tokens_of("\n".join(after.code[j:j_end]))
    if len(was) + len(now) > _MOST_TOKENS:
        return {}
    gone, fresh = set(was) - set(now), set(now) - set(was)
    renames: dict[str, str] = {}
    # With those words made alike, the two texts line up even where a statement is missing.
    masked_was = ["" if word in gone else word for word in was]
    masked_now = ["" if word in fresh else word for word in now]
    for i, j, size in SequenceMatcher(None, masked_was, masked_now, False).get_matching_blocks():
        for a, b in zip(was[i : i + size], now[j : j + size], strict=True):
            if a != b and a.isidentifier() and b.isidentifier():
                renames.setdefault(a, b)
    return renames


def wrong_renames(
    before: Outline, after: Outline, renames: dict[str, str], instruction: str
) -> Iterator[str]:
    def letters(name: str) -> str:
        return name.replace("_", "").lower()

    was, now = declared(before.names), declared(after.names)
    for old, new in renames.items():
        is_a_name = old in was and new in now
        is_asked = is_named(new, instruction) or letters(old) == letters(new)
        if is_a_name and is_named(old, instruction) and not is_asked:
            yield f"{old} would be renamed to {new}, which the prompt does not name"


def beside_a_rename(
    before: Outline, after: Outline, renames: dict[str, str], instruction: str
) -> Iterator[str]:
    """A small model that is asked to rename often changes the code around the name too."""
    names = declared(before.names)
    asked = {
        a: b
        for a, b in renames.items()
        if a in names and is_named(a, instruction) and is_named(b, instruction)
    }
    if not asked:
        return
    was, now = (
        [tuple(asked.get(x, x) for x in tokens_of(line.replace("'", '"'))) for line in each.code]
        for each in (before, after)
    )
    for kind, i, i_end, j, j_end in Alignment(was, now).get_opcodes():
        old, new = Counter(chain(*was[i:i_end])), Counter(chain(*now[j:j_end]))
        changed = {*(old - new), *(new - old)} - {*asked.values()}
        is_asked = any(is_named(x, instruction) for x in changed if re.match(r"\w", x))
        if kind == "replace" and (old - new).keys() - {",", ";"} and not is_asked:
            yield f"line {i + 1} would change in more than the name"
            return


def wrong_values(before: Outline, after: Outline, instruction: str) -> Iterator[str]:
    """Code that the instruction spells out, as in strict=False, must come out so."""
    fresh = declared(after.names) - declared(before.names)
    for name, value in re.findall(
        r"(?a)(\w+) ?= ?(True|False|None|true|false|\d+)\b(?!\.\d)", instruction
    ):
        spelt = re.compile(rf"(?i)\b{name}\b[^=]*=\s*{value}\b")
        has_a_value = any(re.search(rf"\b{name}\b[^=,)]*=[^=]", line) for line in after.code)
        if name in fresh and has_a_value and not any(map(spelt.search, after.code)):
            yield f"{name} would not be {value}"
