"""Whether the names and values that an instruction spells out have come out so."""

import re
from collections import Counter
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import chain

from prompt_lookup.editing.lines import Alignment, indent_of, tokens_of
from prompt_lookup.editing.outline import Outline, declared

_MOST_TOKENS = 5000  # in the changed lines; more are a rewrite, and no rename


def is_named(name: str, instruction: str) -> bool:
    """Some scripts put no space around a name, so only letters like its own bound it."""
    letter = "[A-Za-z0-9_]" if name.isascii() else r"\w"
    return bool(re.search(rf"(?<!{letter}){re.escape(name)}(?!{letter})", instruction))


def _changed_lines(before: Outline, after: Outline) -> tuple[list[list[str]], list[list[str]]]:
    """The tokens of each old one, and of each new one."""
    was: list[list[str]] = []
    now: list[list[str]] = []
    for kind, i, i_end, j, j_end in Alignment(before.code, after.code).get_opcodes():
        if kind != "equal":
            was += map(tokens_of, before.code[i:i_end])
            now += map(tokens_of, after.code[j:j_end])
    return was, now


def renames_in(before: Outline, after: Outline) -> dict[str, str]:
    """Each word that another has replaced, and that is gone from the changed lines."""
    was, now = (list(chain(*lines)) for lines in _changed_lines(before, after))
    if len(was) + len(now) > _MOST_TOKENS:
        return {}
    gone = set(was) - set(now)
    fresh = set(now) - set(was)
    renames: dict[str, str] = {}
    # With those words made alike, the two texts line up even where a statement is missing.
    masked_was = ["" if word in gone else word for word in was]
    masked_now = ["" if word in fresh else word for word in now]
    for i, j, size in SequenceMatcher(None, masked_was, masked_now, False).get_matching_blocks():
        for a, b in zip(was[i : i + size], now[j : j + size], strict=True):
            if a != b and a.isidentifier() and b.isidentifier():
                renames.setdefault(a, b)
    return renames


def asked_renames(
    before: Outline, after: Outline, renames: dict[str, str], instruction: str
) -> dict[str, str]:
    """Those whose two words are both in the instruction, even if the old one is still about."""
    words = set(chain(*chain(*_changed_lines(before, after))))
    named = {word for word in words if word.isidentifier() and is_named(word, instruction)}
    return _swaps(before, after, named) | {a: b for a, b in renames.items() if {a, b} <= named}


def _swaps(before: Outline, after: Outline, words: set[str]) -> dict[str, str]:
    """Where one of these words gives way to a fresh one, in a line that changes in nothing else."""

    def shape(line: list[str]) -> tuple[str, ...]:
        return tuple("" if word in words else word for word in line)

    was, now = _changed_lines(before, after)
    old_words = set(chain(*was))
    new_lines = {shape(line): line for line in now}
    pairs = (x for line in was for x in zip(line, new_lines.get(shape(line), line), strict=True))
    return {old: new for old, new in pairs if new not in old_words}


def wrong_renames(
    before: Outline, after: Outline, renames: dict[str, str], instruction: str
) -> Iterator[str]:
    def letters(name: str) -> str:
        return name.replace("_", "").lower()

    was = declared(before.names)
    now = declared(after.names)
    for old, new in renames.items():
        is_a_name = old in was and new in now
        is_asked = is_named(new, instruction) or letters(old) == letters(new)
        if is_a_name and is_named(old, instruction) and not is_asked:
            yield f"{old} would be renamed to {new}, which the prompt does not name"


def beside_a_rename(
    before: Outline, after: Outline, asked: dict[str, str], instruction: str, indent_counts: bool
) -> Iterator[str]:
    """A small model that is asked to rename often changes or adds code around the name too.

    Another change passes only if the instruction has every word of it. But where a word is swapped
    that the file does not declare, such as a library's name, new lines may be needed.
    """
    is_a_rename = bool(asked.keys() & declared(before.names))
    if not (is_a_rename or _swaps(before, after, {*asked, *asked.values()})):
        return
    was, now = (_statements(each.code, asked, indent_counts) for each in (before, after))
    for _, i, i_end, j, j_end in Alignment(was, now).get_opcodes():
        old = list(chain(*was[i:i_end]))
        new = list(chain(*now[j:j_end]))
        changed = {*(Counter(old) - Counter(new)), *(Counter(new) - Counter(old))}
        words = [x for x in changed - {*asked.values()} if re.match(r"\w", x)]
        is_spelt_out = words and all(is_named(x, instruction) for x in words)
        if old != new and not is_spelt_out and (old or is_a_rename):
            where = f"line {i + 1} would change" if old else f"code would be added at line {i + 1}"
            yield f"{where}, which is more than the rename"
            return


def _statements(
    code: list[str], asked: dict[str, str], indent_counts: bool
) -> list[tuple[str, ...]]:
    """Each line's tokens after the rename, without what a formatter might change."""
    lines = []
    goes_on = False
    for line in code:
        tokens = [asked.get(x, x) for x in tokens_of(line.replace("'", '"')) if x not in ",;"]
        begins_a_statement = tokens and not goes_on and tokens[0] not in ")]}"
        lines.append(
            (indent_of(line), *tokens) if indent_counts and begins_a_statement else (*tokens,)
        )
        goes_on = line.rstrip().endswith(tuple(",([{\\")) if line.strip() else goes_on
    return lines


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


def asks_for_a_comment(before: Outline, instruction: str) -> bool:
    """The word is much alike in many languages. It does not count if the code has it too."""
    found = re.search(r"docstring|\b[ck]omm?ent|коммент|注释|コメント", instruction.lower())
    return found is not None and found[0] not in "\n".join(before.code).lower()
