"""Find the names and replacements that an instruction states, in any natural language."""

import re
from collections import defaultdict
from functools import cache

from prompt_lookup.editing.lines import TOKEN

Tokens = tuple[str, ...]
_SENTENCE_MARK = re.compile(r"(?<=\S)[,.;:!?](?=\s|$)")
_LIST_WORDS = {",", "and", "or"}  # two names with only these between them are merely mentioned


class Instruction:
    def __init__(self, text: str) -> None:
        self.text = text
        self._tokens = tuple(TOKEN.findall(text))
        self._places = defaultdict(list)  # where a quotation of the file may begin
        for place, token in enumerate(TOKEN.finditer(text)):
            if not _SENTENCE_MARK.match(text, token.start()):
                self._places[token[0].casefold()].append(place)
        self.replaces = cache(self._replaces)

    def names(self, word: str) -> bool:
        return bool(self._find(tuple(TOKEN.findall(word)), ignore_case=False))

    def may_name(self, token: str) -> bool:
        """A quick test: return True if the instruction has the token in any letter case."""
        return token.casefold() in self._places

    def _replaces(self, old: Tokens, new: Tokens, ignore_case: bool = False) -> bool:
        """Return True if the instruction mentions both, in either order, with some words between
        them.
        """
        return any(
            first.stop <= second.start and {*self._tokens[first.stop : second.start]} - _LIST_WORDS
            for was in self._find(old, ignore_case)
            for now in self._find(new, ignore_case)
            for first, second in ((was, now), (now, was))
        )

    def _find(self, tokens: Tokens, ignore_case: bool) -> list[slice]:
        fold = str.casefold if ignore_case else str
        starts = self._places.get(tokens[0].casefold(), ()) if tokens else ()
        places = (slice(start, start + len(tokens)) for start in starts)
        return [at for at in places if [*map(fold, self._tokens[at])] == [*map(fold, tokens)]]
