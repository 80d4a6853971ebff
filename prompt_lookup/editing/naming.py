"""Guards for renames: the new name is right, no use of the old one remains, and nothing else
changes.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain

from prompt_lookup.editing.instruction import Instruction
from prompt_lookup.editing.lines import TOKEN, Alignment, indent_of
from prompt_lookup.editing.outline import Definition, Name, Outline, declared, qualified
from prompt_lookup.editing.survival import Comparison

_COMMON_METHODS = {*dir(dict), *dir(list), *dir(str), *dir(set)}  # any object may have these


def swapped_words(code: Comparison) -> dict[str, str]:
    """Map each replaced word to the first word that replaced it."""
    swaps = [(*each.old, *each.new) for each in code.changes if len(each.old) == len(each.new) == 1]
    return {old: new for old, new in reversed(swaps) if old.isidentifier() and new.isidentifier()}


def wrong_renames(
    before: Outline, after: Outline, swaps: Mapping[str, str], instruction: Instruction
) -> Iterator[str]:
    def letters(name: str) -> str:
        return name.replace("_", "").lower()

    old_names = declared(before.names)
    new_names = declared(after.names) - old_names
    for old, new in swaps.items():
        is_asked = instruction.names(new) or letters(old) == letters(new)
        if old in old_names and new in new_names and instruction.names(old) and not is_asked:
            yield f"{old} would be renamed to {new}, which the prompt does not name"


def beside_a_rename(
    before: Outline,
    after: Outline,
    swaps: Mapping[str, str],
    instruction: Instruction,
    indent_counts: bool,
) -> tuple[list[int], list[int]]:
    """Return the other lines that a rename changes, and the lines before which it adds code.

    Small models often do both. Another change passes only if the instruction has every word of it.
    Where the file does not declare the word, as with a library's name, new lines may be needed.
    """
    asked = {old: new for old, new in swaps.items() if instruction.replaces((old,), (new,))}
    changed: list[int] = []
    added: list[int] = []
    if not asked:
        return changed, added
    is_a_rename = bool(asked.keys() & declared(before.names))
    was, now = (_statements(each.code, asked, indent_counts) for each in (before, after))
    for kind, i, i_end, j, j_end in Alignment(was, now).get_opcodes():
        if kind == "equal":
            continue
        old = list(chain(*was[i:i_end]))
        new = list(chain(*now[j:j_end]))
        differing = {*(Counter(old) - Counter(new)), *(Counter(new) - Counter(old))}
        words = [x for x in differing - {*asked.values()} if re.match(r"\w", x)]
        if old != new and not (words and all(map(instruction.names, words))):
            changed += (line for line in range(i, i_end) if was[line])
            added += [i] if is_a_rename and not old else []
    return changed, added


def _statements(
    code: list[str], asked: dict[str, str], indent_counts: bool
) -> list[tuple[str, ...]]:
    """Return each line's tokens after the rename, without what a formatter might change."""
    lines = []
    continues = False
    for line in code:
        words = TOKEN.findall(line.replace("'", '"').replace(",", " ").replace(";", " "))
        tokens = tuple([asked.get(word, word) for word in words])
        begins_a_statement = tokens and not continues and tokens[0] not in ")]}"
        lines.append((indent_of(line), *tokens) if indent_counts and begins_a_statement else tokens)
        continues = line.rstrip()[-1] in ",([{\\" if line.strip() else continues
    return lines


def defined_twice(before: Outline, after: Outline, instruction: Instruction) -> list[str]:
    """Return the functions that would get a duplicate definition, beside them or inside them."""
    was, now = (Counter(name for name, _ in qualified(x.definitions)) for x in (before, after))
    twins: dict[str, None] = {}
    for name, each in qualified(after.definitions):
        is_twin = was[name] == 1 and each.has_code and not instruction.names(each.name)
        is_nested = each.inner and f".{name}".endswith(f".{each.name}.{each.name}")
        if now[name] > was[name] and (is_twin or is_nested):
            twins[name] = None
    return list(twins)


def stranded(before: Outline, after: Outline, swaps: Mapping[str, str]) -> list[Name]:
    """Return the first use of each name that the file, or its own function, no longer declares."""
    members = {full.rpartition(".")[2] for full, _ in qualified(before.definitions) if "." in full}
    members |= {name.text for name in before.names if name.is_declared and name.is_member}
    members -= _COMMON_METHODS
    gone = declared(before.names) - declared(after.names)
    uses = [x for x in after.names if x.text in gone and (not x.is_member or x.text in members)]

    was, now = map(_names_by_line, (before, after))
    old_locals: dict[str, set[str]] = defaultdict(set)
    for full, each in qualified(before.definitions):
        if each.has_code:
            own = declared([name for line in each.lines for name in was[line]]) - {each.name}
            for key in (full, ".".join(swaps.get(part, part) for part in full.split("."))):
                old_locals[key] |= own
    defined = {each.name for _, each in qualified(after.definitions)}

    def check(found: list[Definition], scope: str) -> None:
        for each in found:
            if each.has_code:  # this covers the functions inside it too
                names = [name for line in each.lines for name in now[line]]
                lost = old_locals[scope + each.name] - declared(names) - defined
                uses.extend(name for name in names if name.text in lost)
            else:
                check(each.inner, f"{scope}{each.name}.")

    check(after.definitions, "")
    first = {name.text: name for name in sorted(uses, key=lambda name: -name.line)}
    return sorted(first.values(), key=lambda name: name.line)


def _names_by_line(outline: Outline) -> dict[int, list[Name]]:
    by_line = defaultdict(list)
    for name in outline.names:
        if not name.is_member:
            by_line[name.line].append(name)
    return by_line


def wrong_values(before: Outline, after: Outline, instruction: Instruction) -> Iterator[str]:
    """Check a value that the instruction gives to a new name, as in strict=False."""
    settings = r"(?a)(\w+) ?= ?(True|False|None|true|false|\d+)\b(?!\.\d)"
    for name, value in re.findall(settings, instruction.text):
        is_new = name in declared(after.names) - declared(before.names)
        spelled = re.compile(rf"(?i)\b{name}\b[^=]*=\s*{value}\b")
        has_a_value = any(re.search(rf"\b{name}\b[^=,)]*=[^=]", line) for line in after.code)
        if is_new and has_a_value and not any(map(spelled.search, after.code)):
            yield f"{name} would not be {value}"
