"""Check the first exercise of docs/exercises.md: python examples/check_my_answer.py mine.py"""

import runpy
import sys
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

# A function's name, its arguments, the right answer, and what the case is about.
CASES: list[tuple[str, tuple[Any, ...], list[int], str]] = [
    ("lookup", ([1, 2, 3], 2), [], "With no earlier match, there is nothing to guess."),
    ("lookup", ([5, 6, 7, 8, 5], 2), [6, 7], "Copy from a match, but not the end itself."),
    ("lookup", ([5, 6, 7, 8, 5], 3), [6, 7, 8], "Copy as many tokens as n_draft says."),
    ("lookup", ([5, 6, 5], 9), [6, 5], "If the text runs out, copy what there is."),
    ("lookup", ([2, 8, 1, 2, 9, 1, 2], 1), [9], "Try the longest n-gram first."),
    ("lookup", ([2, 3, 8, 1, 2, 3, 9, 1, 2, 3], 1), [9], "The longest n-gram has three tokens."),
    ("lookup", ([5, 6, 0, 5, 7, 1, 5], 1), [6], "Of equal matches, take the first."),
    ("lookup", ([4, 4], 1), [4], "A match may lie right before the end."),
    ("lookup", ([4], 1), [], "A text may be shorter than the n-gram."),
    ("accept", ([], [7]), [7], "With no guesses, a pass still gives one token more than it kept."),
    ("accept", ([1, 2], [7, 2, 3]), [7], "After a wrong guess, the later rows saw the wrong text."),
    ("accept", ([1, 2, 3], [1, 9, 3, 4]), [1, 9], "Keep the right guesses, and the correction."),
    ("accept", ([1, 2], [1, 2, 3]), [1, 2, 3], "If all guesses are right, the last row adds one."),
]


def first_mistake(answer: Mapping[str, Any]) -> str | None:
    for name, arguments, expected, lesson in CASES:
        if not callable(answer.get(name)):
            return f"Your file has no function called {name} yet."
        call, given = f"{name}{arguments}", deepcopy(arguments)
        try:
            result = answer[name](*given)
        except Exception as error:
            return f"{call} raised {error!r}, and should give {expected}.\n{lesson}"
        if result != expected:
            return f"{call} gave {result}, and should give {expected}.\n{lesson}"
        if given != arguments:
            return f"{call} changed its arguments.\nThe decoder still needs them, so make a copy."
    return None


if __name__ == "__main__":
    if len(sys.argv) != 2 or not Path(sys.argv[1]).is_file():
        sys.exit("error: name your file, as in: python examples/check_my_answer.py mine.py")
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # later answers import from it
    try:
        mine = runpy.run_path(sys.argv[1])
    except Exception as error:
        sys.exit(f"error: {sys.argv[1]} does not run, so fix that first: {error}")
    if mistake := first_mistake(mine):
        sys.exit(mistake)
    print("All right. That is the whole technique; examples/minimal.py puts a model around it.")
