"""What an edit would break or lose.

The guards look at the change. Of the instruction they read only the names that the code has too,
so they judge alike whatever its language.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from prompt_lookup.editing.document import Document
from prompt_lookup.editing.losses import Findings, check_lines, is_named
from prompt_lookup.editing.naming import beside_a_rename, renames_in, wrong_renames, wrong_values
from prompt_lookup.editing.outline import Definition, Name, Outline, declared, qualified

_MOST_NAMED = 5
_COMMON_METHODS = {*dir(dict), *dir(list), *dir(str), *dir(set)}  # any object may have these


def findings(old: Document, new: Document, instruction: str, spans: Sequence[range]) -> Findings:
    """`spans` are the lines of `old` that the model wrote again."""
    found, before, after = Findings(), old.outline, new.outline
    pairs = _Pairs(instruction)
    renames = renames_in(before, after)
    if len(after.errors) > len(before.errors):
        cause = after.errors[-1] if before.errors else after.errors[0]
        found.faults.append(f"it would no longer be valid {old.language.title()} ({cause})")
    elif before.definitions or not before.errors:
        pairs.counts = Counter(each.name for _, each in qualified(after.definitions))
        pairs.counts.subtract(each.name for _, each in qualified(before.definitions))
        pairs.compare(before.definitions, after.definitions, "")
        found.faults += _listed(pairs.doubled, "would be defined twice")
        found.faults += _stranded(before, after, pairs)
        found.faults += wrong_renames(before, after, renames, instruction)
        found.faults += wrong_values(before, after, instruction)
        found.doubts += _listed(pairs.lost, "would vanish")
        found.remarks += _listed([each.name for each in pairs.dropped], "vanishes")
    if not found.doubts:
        check_lines(old, new, instruction, spans, renames, pairs.dropped, found)
    if not (found.doubts or found.faults):
        found.doubts += beside_a_rename(before, after, renames, instruction)
    return found


def _listed(names: list[str], fate: str) -> list[str]:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return [f"{', '.join(names[:_MOST_NAMED])}{more} {fate}"] if names else []


@dataclass
class _Pairs:
    """Each old definition with its new one: of the same name, or else in the same place."""

    instruction: str
    counts: Counter[str] = field(default_factory=Counter)  # how often each name was gained
    kept: list[tuple[Definition, Definition]] = field(default_factory=list)
    dropped: list[Definition] = field(default_factory=list)  # and named in the instruction
    lost: list[str] = field(default_factory=list)
    doubled: list[str] = field(default_factory=list)

    def _is_named(self, each: Definition) -> bool:
        return is_named(each.name.rpartition(".")[2] or each.name, self.instruction)

    def compare(self, before: list[Definition], after: list[Definition], scope: str) -> None:
        unpaired, gone = set(range(len(after))), []
        places: dict[str, list[int]] = {}
        for i, each in enumerate(after):
            places.setdefault(each.name, []).append(i)
        last = -1  # the new place of the last definition that stayed
        for each in before:
            if places.get(each.name):
                unpaired.remove(last := places[each.name].pop(0))
                self._compare_one(each, after[last], scope)
            else:
                gone.append((each, last))
        old_names = Counter(each.name for each in before)
        for new in (after[i] for i in sorted(unpaired)):
            is_twin = old_names[new.name] == 1 and new.has_code and not self._is_named(new)
            is_within_itself = new.inner and f".{scope}".endswith(f".{new.name}.")
            self.doubled += [scope + new.name] * bool(is_twin or is_within_itself)

        renamed: set[int] = set()
        for each, last in sorted(gone, key=lambda pair: not self._is_named(pair[0])):
            place = last + 1
            while place in renamed:
                place += 1
            if place in unpaired:
                renamed.add(place)
                unpaired.remove(place)
                self._compare_one(each, after[place], scope)
            elif self._is_named(each):
                self.dropped.append(each)
            elif self.counts[each.name] < 0:  # else it has moved
                self.lost.append(scope + each.name)

    def _compare_one(self, old: Definition, new: Definition, scope: str) -> None:
        self.kept.append((old, new))
        if old.has_code and not new.has_code:
            self.lost.append(f"the body of {scope}{old.name}")
        self.compare(old.inner, new.inner, f"{scope}{old.name}.")


def _stranded(before: Outline, after: Outline, pairs: _Pairs) -> Iterator[str]:
    """Uses of a name that is no longer declared, in the whole file or in a function of its own."""
    everything = qualified(before.definitions)
    members = {full.rpartition(".")[2] for full, _ in everything if "." in full}
    members |= {name.text for name in before.names if name.is_declared and name.is_member}
    gone = declared(before.names) - declared(after.names)
    uses = [
        name
        for name in after.names
        if name.text in gone and (not name.is_member or name.text in members - _COMMON_METHODS)
    ]
    outer = {each.name for _, each in qualified(after.definitions)}
    for old, new in pairs.kept:
        is_changed = [before.code[i] for i in old.lines] != [after.code[i] for i in new.lines]
        if old.has_code and is_changed:
            was = [name for name in before.names if name.line in old.lines and not name.is_member]
            now = [name for name in after.names if name.line in new.lines and not name.is_member]
            around = [name for x, y in pairs.kept if _encloses(y, new) for name in _in(after, y)]
            gone = declared(was) - declared([*now, *around]) - outer - {old.name}
            uses += [name for name in now if name.text in gone]
    first = {name.text: name.line for name in sorted(uses, key=lambda name: -name.line)}
    for text, line in list(first.items())[:_MOST_NAMED]:
        yield f"{text} would no longer be defined, though line {line + 1} still uses it"


def _encloses(outer: Definition, inner: Definition) -> bool:
    return outer.has_code and outer is not inner and inner.lines.start in outer.lines


def _in(outline: Outline, definition: Definition) -> list[Name]:
    return [name for name in outline.names if name.line in definition.lines]
