"""What an edit would break or lose.

The guards look at the change. Of the instruction they read only the names that the code has too,
and the word "comment". A name in it is never leave to drop what it names.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from prompt_lookup.editing import naming
from prompt_lookup.editing.document import Document
from prompt_lookup.editing.losses import changes_a_comment, given_way, losses
from prompt_lookup.editing.outline import Definition, Name, Outline, declared, qualified

_MOST_NAMED = 5
_COMMON_METHODS = {*dir(dict), *dir(list), *dir(str), *dir(set)}  # any object may have these


@dataclass
class Findings:
    """Each is a clause about the file, such as "f would vanish"."""

    faults: list[str] = field(default_factory=list)  # only --force writes these
    doubts: list[str] = field(default_factory=list)  # or a yes at the terminal
    losses: list[str] = field(default_factory=list)  # or --allow-deletions


def findings(old: Document, new: Document, instruction: str) -> Findings:
    found = Findings()
    before = old.outline
    after = new.outline
    if len(after.errors) > len(before.errors):
        cause = after.errors[-1] if before.errors else after.errors[0]
        found.faults.append(f"it would no longer be valid {old.language.title()} ({cause})")
        return found

    renames = naming.renames_in(before, after)
    asked = naming.asked_renames(before, after, renames, instruction)
    if before.definitions or not before.errors:
        pairs = _Pairs(instruction)
        pairs.counts = Counter(each.name for _, each in qualified(after.definitions))
        pairs.counts.subtract(each.name for _, each in qualified(before.definitions))
        pairs.compare(before.definitions, after.definitions, "")
        found.faults += _listed(pairs.doubled, "would be defined twice")
        found.faults += _stranded(before, after, pairs)
        found.faults += naming.wrong_renames(before, after, renames, instruction)
        found.faults += naming.wrong_values(before, after, instruction)
        found.losses += _listed(pairs.lost, "would vanish")

    # A word that stands in the place of another is a loss, unless it is that one's new name.
    was = declared(before.names)
    now = declared(after.names)
    lost = losses(old, new, {a: b for a, b in renames.items() if a in was and b in now} | asked)
    found.faults += _lines(
        given_way(old, new, lost.lines), "would give way to a placeholder or a remark"
    )
    found.losses += _lines(lost.lines, "would vanish")
    found.losses += [f"the comments on {x}" for x in _lines(lost.comments, "would vanish")]
    found.losses = found.losses or _listed([f"`{word}`" for word in lost.words], "would vanish")
    is_python = old.language == "python"
    found.doubts += naming.beside_a_rename(before, after, asked, instruction, is_python)
    asks_for_a_comment = before.is_parsed and naming.asks_for_a_comment(before, instruction)
    if asks_for_a_comment and not (before.errors or changes_a_comment(old, new)):
        found.doubts.append("the code would change, and no comment would")
    return found


def _lines(lines: Sequence[int], fate: str) -> list[str]:
    """As in "lines 2-4, 9 would vanish"."""
    runs = []
    for _, run in groupby(enumerate(lines), lambda pair: pair[1] - pair[0]):
        first, *rest = (line + 1 for _, line in run)
        runs.append(f"{first}-{rest[-1]}" if rest else str(first))
    return [f"{'lines' if len(lines) > 1 else 'line'} {x}" for x in _listed(runs, fate)]


def _listed(names: list[str], fate: str) -> list[str]:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return [f"{', '.join(names[:_MOST_NAMED])}{more} {fate}"] if names else []


@dataclass
class _Pairs:
    """Each old definition with its new one: of the same name, or else in the same place."""

    instruction: str
    counts: Counter[str] = field(default_factory=Counter)  # how often each name was gained
    kept: list[tuple[Definition, Definition]] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)
    doubled: list[str] = field(default_factory=list)

    def _is_named(self, each: Definition) -> bool:
        return naming.is_named(each.name.rpartition(".")[2] or each.name, self.instruction)

    def compare(self, before: list[Definition], after: list[Definition], scope: str) -> None:
        unpaired = set(range(len(after)))
        gone = []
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
            elif self.counts[each.name] < 0:  # else it has moved
                self.lost.append(scope + each.name)

    def _compare_one(self, old: Definition, new: Definition, scope: str) -> None:
        self.kept.append((old, new))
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
