"""What an edit would break or lose. Any finding keeps it from being written, unless by --force."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from prompt_lookup.editing.definitions import Definition, ParseError, definitions, statement_lines
from prompt_lookup.editing.document import Document
from prompt_lookup.editing.lines import Alignment

_LONG_RUN = 4  # this many lines may not vanish together, blank ones aside
_LONG_RUN_IF_ASKED = 10  # the same, if the prompt asks for something to go
_ASKS_TO_REMOVE = re.compile(r"(?i)\b(remov|delet|drop|strip|simplif|shorten|inlin|cut|get rid)")
_ASKS_TO_ADD = re.compile(r"(?i)\b(renam|add\b|insert\b|document\b|annotate\b)")
_ASKS_FOR_A_VALUE = re.compile(
    r"""(?i)\b(change|set)\b.{1,80} to ([-\d"']|true\b|false\b|none\b)"""
)
_ASKS_TO_REWORK = re.compile(
    r"(?i)\b(replac|rewrit|refactor|convert|merg|combin|extract|turn|use\b|instead|in place of)"
)
_MOST_NAMED = 5


def findings(old: Document, new: Document, prompt: str) -> list[str]:
    """Each is a clause about the file, such as "the definition of f would vanish"."""
    changes, fewer_statements = _Changes(prompt), 0
    try:
        before = definitions(old.language, old.lines)
    except ParseError:
        pass  # it was broken already, and the edit may be a step towards mending it
    else:
        try:
            after = definitions(old.language, new.lines)
        except ParseError as error:
            loss = [*_vanished_lines(old, new, _Changes(prompt))]
            return [*loss, f"it would no longer be valid {old.language.title()} ({error})"]
        changes.counts = Counter(_names(after))
        changes.counts.subtract(_names(before))
        changes.compare(before, after, "")
        if old.language == "python" and _asks_to_keep_the_code(prompt):
            staying = [i for i in statement_lines(old.lines) if i not in changes.excused]
            fewer_statements = len(staying) - len(statement_lines(new.lines))
    found = []
    for names, fate in ((changes.lost, "vanish"), (changes.doubled, "be defined twice")):
        if names:
            more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
            found.append(f"{', '.join(names[:_MOST_NAMED])}{more} would {fate}")
    found = found or [*_vanished_lines(old, new, changes)]
    if fewer_statements > 0 and not found:
        count = "a statement" if fewer_statements == 1 else f"{fewer_statements} statements"
        found.append(f"{count} would vanish, which the prompt does not ask for")
    return found


def _asks_to_keep_the_code(prompt: str) -> bool:
    """To add, rename or set a value needs no statement to go. Other edits often do."""
    asks_more = _ASKS_TO_REMOVE.search(prompt) or _ASKS_TO_REWORK.search(prompt)
    return bool(_ASKS_TO_ADD.search(prompt) or _ASKS_FOR_A_VALUE.search(prompt)) and not asks_more


def _names(found: list[Definition]) -> Iterator[str]:
    for each in found:
        yield each.name
        yield from _names(each.inner)


@dataclass
class _Changes:
    prompt: str
    counts: Counter[str] = field(default_factory=Counter)  # how often each name was gained
    lost: list[str] = field(default_factory=list)
    doubled: list[str] = field(default_factory=list)
    excused: set[int] = field(default_factory=set)  # the lines of definitions that may go
    excused_keys: list[str] = field(default_factory=list)

    def is_named(self, name: str) -> bool:
        return bool(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", self.prompt))

    def compare(self, before: list[Definition], after: list[Definition], scope: str) -> None:
        """Pair each old definition with a new one: of the same name, or else in the same place."""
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
        twins = [after[i] for i in unpaired if old_names[after[i].name] == 1 and after[i].has_code]
        self.doubled += [scope + x.name for x in twins if not self.is_named(x.name)]

        renamed: set[int] = set()
        for each, last in sorted(gone, key=lambda pair: not self.is_named(pair[0].name)):
            place = last + 1
            while place in renamed:
                place += 1
            if place in unpaired:
                renamed.add(place)
                unpaired.remove(place)
                self._compare_one(each, after[place], scope)
            elif self.is_named(each.name) or self.counts[each.name] >= 0:  # asked for, or moved
                self.excused.update(each.lines)
                self.excused_keys += [] if each.lines else [each.name]
            else:
                self.lost.append(scope + each.name)

    def _compare_one(self, old: Definition, new: Definition, scope: str) -> None:
        if old.has_code and not new.has_code and not _ASKS_TO_REMOVE.search(self.prompt):
            self.lost.append(f"the body of {scope}{old.name}")
        self.compare(old.inner, new.inner, f"{scope}{old.name}.")


def _vanished_lines(old: Document, new: Document, changes: _Changes) -> Iterator[str]:
    numbers = [i for i, line in enumerate(old.lines) if line.strip() and i not in changes.excused]
    before = [old.lines[i].strip() for i in numbers]
    after = [line.strip() for line in new.lines if line.strip()]
    missing = Counter(before) - Counter(after)  # a line that has only moved is not among these
    longest = _LONG_RUN_IF_ASKED if _ASKS_TO_REMOVE.search(changes.prompt) else _LONG_RUN
    runs, size = [], len("".join(before))
    for kind, i, i_end, j, j_end in Alignment(before, after).get_opcodes():
        lost = [line for line in before[i:i_end] if kind != "equal" and missing[line]]
        is_rewrapped = 2 * len("".join(after[j:j_end])) >= len("".join(lost))
        if any(key in line for key in changes.excused_keys for line in lost[:2]):
            size -= len("".join(lost))
        elif len(lost) - (j_end - j) >= longest and not is_rewrapped:
            runs.append(f"lines {numbers[i] + 1}-{numbers[i_end - 1] + 1} would vanish")
    if 2 * len("".join(after)) < size and len(after) < len(before):
        yield "most of it would vanish"
    else:
        yield from runs[:_MOST_NAMED]
