"""Extract the new text from a model's reply. An ambiguous reply yields no text.

The reply should be the text, followed by a closing fence. But the text may have fences of its own,
the model may add some, and it often continues with remarks. The original text tells them apart: a
fence that was copied from it belongs to the text, and the text cannot end while the reply is still
copying the original.
"""

import re

from prompt_lookup.editing.lines import Alignment
from prompt_lookup.editing.parsing import ALWAYS_PARSED
from prompt_lookup.editing.parts import Part

_FENCE = re.compile(r"\s*`{3,}([^`]*)")  # with the language that may follow it
_THOUGHT = re.compile(r"</?think>|\[/?THINK\]")


def new_lines(reply: str, part: Part, fence: str, ran_out: bool) -> list[str] | None:
    """Return the lines that replace the part, or None if the reply is ambiguous."""
    lines = re.split(r"\r\n|\r|\n", reply)
    old = part.margin.shown
    while lines and not lines[-1].strip():
        lines.pop()
    copied = _copied(old, lines)
    added = [i for i, line in enumerate(lines) if _FENCE.fullmatch(line) and i not in copied]
    end = _closing_fence(lines, added, fence)
    body = lines[:end]
    ends_alike = bool(body and old) and _filled(body)[-1:] == _filled(old)[-1:]
    # some models stop without a fence; the reply must then end as the original does
    if end is None:
        is_whole = ends_alike and body[-1].endswith(old[-1].lstrip())
        is_whole = is_whole and _filled(body).count(old[-1].strip()) >= _filled(old).count(
            old[-1].strip()
        )
        is_certain = is_whole and not ran_out
    else:
        is_certain = _is_last(part, lines, end, copied, fence, ends_alike, ran_out)

    inside = [i for i in added if i < len(body)]  # the fences of blocks that the model has added
    first_copy = min(copied, default=0)
    if (
        inside
        and not part.document.is_prose
        and not first_copy < inside[0] < max(copied, default=0)
    ):
        return None  # code does not begin or end with such a block, so it belongs to a remark
    if inside and copied and inside[0] < first_copy and max(copied) < inside[-1]:
        return None  # the model began again, and put the whole text in a block
    is_balanced = (_count_fences(body) - _count_fences(old)) % 2 == 0
    has_thought = len(_THOUGHT.findall("\n".join(body))) > len(_THOUGHT.findall("\n".join(old)))
    if not (is_certain and is_balanced) or has_thought:
        return None
    filled = [i for i, line in enumerate(body) if line.strip()]
    body = body[filled[0] : filled[-1] + 1] if filled else []
    if part.is_whole:
        return body
    restored = part.margin.restored(body)
    return restored and _without_surroundings(restored, part)


def _filled(lines: list[str]) -> list[str]:
    return [line.strip() for line in lines if line.strip()]


def _count_fences(lines: list[str]) -> int:
    return sum(bool(_FENCE.fullmatch(line)) for line in lines)


def _is_bare(line: str) -> bool:
    """Return True for a fence with no language after it. Only such a fence can close a block."""
    return not line.strip().strip("`")


def _copied(old: list[str], lines: list[str]) -> set[int]:
    """Return the indices of the reply's lines that repeat the original's lines, in order."""
    # The reply gets one more line, so that its last fence is not paired just for being last.
    stripped = [line.strip() for line in old], [*(line.strip() for line in lines), None]
    runs = [code[3:] for code in Alignment(*stripped).get_opcodes() if code[0] == "equal"]
    return {i for run in runs for i in range(*run) if lines[i].strip()}


def _closing_fence(lines: list[str], added: list[int], fence: str) -> int | None:
    if len(fence) > 3 and fence in (ours := [line.strip() for line in lines]):
        return ours.index(fence)
    is_open = False
    for i in added:
        if _is_bare(lines[i]) and not is_open:
            return i
        is_open = not _is_bare(lines[i])
    return None


def _is_last(
    part: Part,
    lines: list[str],
    end: int,
    copied: set[int],
    fence: str,
    ends_alike: bool,
    ran_out: bool,
) -> bool:
    """Return True if the fence at `end` certainly closes the reply, and opens no new block."""
    if len(fence) > 3 and lines[end].strip() == fence:
        return True
    if ends_alike and not part.document.is_prose:
        return True
    if max(copied, default=0) > end:  # the reply copies more of the original after this fence
        return False
    later = [i for i in range(end + 1, len(lines)) if _FENCE.fullmatch(lines[i])]
    # if the next fence opens a block, this one did not; a parser would also notice an error
    if later:
        return not _is_bare(lines[later[0]]) or part.document.language in ALWAYS_PARSED
    is_cut_short = not ends_alike and len(_filled(lines[:end])) < len(_filled(part.lines))
    return not (ran_out or (is_cut_short and part.document.is_prose and lines[end + 1 :]))


def _without_surroundings(body: list[str], part: Part) -> list[str] | None:
    """Return the body, or None if it starts or ends with a line from just outside the part.

    A model may copy the surrounding lines too, and it is then unclear what it meant by them.
    """
    lines = part.document.lines
    own = set(_filled(part.lines))
    new = _filled(body)
    before = _filled(lines[: part.span.start])
    after = _filled(lines[part.span.stop :])
    for edge, neighbours in ((new[:1], before[-1:]), (new[-1:], after[:1])):
        if edge and edge == neighbours and edge[0] not in own and any(map(str.isalnum, edge[0])):
            return None
    return body
