"""Judge an edit: what it would remove or break, and what permission that needs."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby

from prompt_lookup.editing import naming
from prompt_lookup.editing.document import Document
from prompt_lookup.editing.instruction import Instruction
from prompt_lookup.editing.lines import TOKEN, Alignment
from prompt_lookup.editing.survival import Change, Comparison

_MOST_LISTED = 20  # names, or runs of lines; the rest are counted
_PLACEHOLDER = re.compile(r"(\.\.\.|…|todo!\(\)|unimplemented!\(\)|raise NotImplementedError.*);?")
_SENTENCE = re.compile(r"[^\W\da-z][^=:;(){}<>\[\]$]{9,}[.!?。]")
_COMMENT_IN_ANY_LANGUAGE = re.compile(r"docstring|\b[ck]omm?ent|коммент|注释|コメント")


@dataclass
class Findings:
    """Each finding is a clause about the file, such as "line 3 would be removed"."""

    faults: list[str] = field(default_factory=list)  # these need --force
    doubts: list[str] = field(default_factory=list)  # these need a confirmation or --force
    # these need a confirmation, --allow-deletions or --force
    losses: list[str] = field(default_factory=list)


def findings(old: Document, new: Document, prompt: str) -> Findings:
    found = Findings()
    instruction = Instruction(prompt)
    before = old.outline
    after = new.outline
    text = Comparison(old.lines, new.lines)
    has_comments = before.code != old.lines or after.code != new.lines
    code = Comparison(before.code, after.code) if has_comments else text

    is_prose = _prose_test(old)
    lost = _fates(text, text.losses(instruction, is_prose))
    if len(after.errors) > len(before.errors):
        cause = after.errors[-1] if before.errors else after.errors[0]
        found.faults.append(f"it would no longer be valid {old.language.title()} ({cause})")
        found.losses = _described(lost)
        return found
    if not lost and code is not text and not (old.is_prose or before.errors):
        hidden = _fates(code, code.losses(instruction, is_prose))
        lost = dict.fromkeys(hidden, "commented out")
    found.losses = _described(lost)
    found.faults += about_lines(
        _replaced_by_filler(old, new, lost), "would be replaced by a placeholder"
    )
    if _may_hide_an_error(code, after.unparsed):
        cause = f"the file is not valid {old.language.title()} ({after.errors[0]})"
        found.doubts.append(f"the syntax of the change cannot be checked, because {cause}")

    swaps = naming.swapped_words(code)
    if before.definitions or not before.errors:
        if twins := naming.defined_twice(before, after, instruction):
            found.faults.append(f"{_listed(twins)} would be defined twice")
        if uses := naming.stranded(before, after, swaps):
            (where,) = about_lines({name.line for name in uses}, "of the new text")
            names = _listed([name.text for name in uses])
            found.faults.append(f"{names} would no longer be defined, but still used in {where}")
        found.faults += naming.wrong_renames(before, after, swaps, instruction)
        found.faults += naming.wrong_values(before, after, instruction)
    is_python = old.language == "python"
    changed, added = naming.beside_a_rename(before, after, swaps, instruction, is_python)
    found.doubts += about_lines(changed, "would change by more than the rename")
    found.doubts += about_lines(added, "would have code added above, beside the rename")
    if _lacks_the_comment(old, new, prompt):
        found.doubts.append("the code would change, and no comment would")
    return found


def _prose_test(document: Document) -> Callable[[str, int], bool]:
    """Return a test of whether a word on a line is prose: in a comment, or in a text."""
    code = document.outline.code
    if document.is_prose:
        code = []
        in_block = False
        for line in document.lines:
            in_block ^= line.lstrip().startswith(("```", "~~~"))
            code.append(line if in_block else " ".join(re.findall(r"`[^`]*`|://\S*", line)))
    words_of_code = cache(lambda line: set(TOKEN.findall(code[line])))
    return lambda word, line: word not in words_of_code(line)


def _fates(comparison: Comparison, losses: Sequence[Change]) -> dict[int, str]:
    """Return what would happen to each old line that loses a token."""
    old = comparison.old
    arrived = {
        comparison.new.lines[line]
        for change in comparison.changes
        if losses and change.new
        for line in comparison.new.lines_of(change.new_start, len(change.new))
    }
    fates = {}
    for change in losses:
        end = change.start + len(change.old)
        for line in old.lines_of(change.start, len(change.old)):
            is_whole = change.start <= old.starts[line] and old.starts[line + 1] <= end
            if is_whole and old.lines[line] in arrived:
                fates[line] = "moved"
            elif old.lines[line]:
                fates[line] = "removed" if is_whole and not change.new else "changed"
    return fates


def _described(fates: dict[int, str]) -> list[str]:
    by_fate: dict[str, list[int]] = {}
    for line, fate in fates.items():
        by_fate.setdefault(fate, []).append(line)
    return [x for fate, lines in by_fate.items() for x in about_lines(lines, f"would be {fate}")]


def about_lines(lines: Collection[int], predicate: str) -> list[str]:
    """Return a clause such as "lines 2-4, 9 would be removed", or none if there are no lines."""
    runs = []
    for _, run in groupby(enumerate(sorted(lines)), lambda pair: pair[1] - pair[0]):
        first, *rest = (line + 1 for _, line in run)
        runs.append(f"{first}-{rest[-1]}" if rest else str(first))
    if len(runs) > _MOST_LISTED:
        return [f"{len(lines):,} lines ({', '.join(runs[:_MOST_LISTED])} and others) {predicate}"]
    return [f"{'lines' if len(lines) > 1 else 'line'} {_listed(runs)} {predicate}"] if runs else []


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + more


def _may_hide_an_error(code: Comparison, unparsed: Collection[int]) -> bool:
    """Return True if the change, beyond swapping words, lies where the parser has given up."""
    return bool(unparsed) and any(
        line in unparsed
        for change in code.changes
        if not (
            len(change.old) == len(change.new) == 1
            and re.match(r"\w", change.old[0])
            and re.match(r"\w", change.new[0])
        )
        for line in code.new.lines_of(max(change.new_start - 1, 0), len(change.new) + 1)
    )


def _replaced_by_filler(old: Document, new: Document, lost: Collection[int]) -> list[int]:
    """Return the lost lines of code that were replaced by only a placeholder or a remark."""
    if old.is_prose or not lost:
        return []
    old_lines, new_lines = ([line.strip() for line in each.lines] for each in (old, new))
    known = {"", *old_lines}
    found: list[int] = []
    for _, i, i_end, j, j_end in Alignment(old_lines, new_lines).get_opcodes():
        fresh = [k for k in range(j, j_end) if new_lines[k] not in known]
        if fresh and all(_is_filler(new, k) for k in fresh):
            said = "\n".join(new_lines[k] for k in fresh)  # a line may have been commented out
            gone = (k for k in range(i, i_end) if k in lost and not _is_filler(old, k))
            found += (k for k in gone if old_lines[k] not in said)
    return found


def _is_filler(document: Document, line: int) -> bool:
    code = document.outline.code[line].strip()
    is_a_remark = not document.outline.is_parsed and _SENTENCE.fullmatch(code)
    return bool(not code or _PLACEHOLDER.fullmatch(code) or is_a_remark)


def _lacks_the_comment(old: Document, new: Document, prompt: str) -> bool:
    """Return True if the instruction asks for a comment, and no comment would change."""
    word = _COMMENT_IN_ANY_LANGUAGE.search(prompt.lower())
    outline = old.outline
    if not word or not outline.is_parsed or outline.errors:
        return False
    is_a_name = word[0] in "\n".join(outline.code).lower()
    return not is_a_name and list(_comments(old)) == list(_comments(new))


def _comments(document: Document) -> Iterator[str]:
    for line, code in zip(document.lines, document.outline.code, strict=True):
        if line != code:
            yield line.replace(code.strip(), "", 1).strip()
