"""Constrain a reply to a JSON schema or a grammar, through llguidance.

The mask is part of sampling, so it changes the reply, but in the same way for every drafter.
"""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from prompt_lookup.chat.grammars.schemas import restated
from prompt_lookup.chat.grammars.wrappers import unwrapped
from prompt_lookup.chat.tokenizer import Tokenizer, check_tokenizer
from prompt_lookup.core.errors import InputError, require
from prompt_lookup.core.target import Target

# The allowed whitespace is a space, or a newline with an indent. With unlimited whitespace a model
# may write nothing else forever. With none, the text is so unlike its training data that it writes
# nonsense.
LAYOUT: dict[str, Any] = {"whitespace_pattern": r" |\n[ \t]{0,20}"}


class Grammar:
    """A constraint for `PromptLookupDecoder`, from a JSON `schema` or a `lark` grammar."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        schema: Mapping[str, Any] | bool | None = None,
        *,
        lark: str | None = None,
    ) -> None:
        if (schema is None) == (lark is None):
            raise InputError("a Grammar takes a schema or a lark grammar; give one of them")
        self._tokenizer = check_tokenizer(tokenizer)
        self.is_json = lark is None
        self._grammar = compile_grammar(lark or f"start: {self.json_rule(unwrapped(schema))}")
        self._starts: dict[tuple[int, frozenset[int]], LarkState] = {}

    @staticmethod
    def json_rule(schema: Any) -> str:
        """Return a schema as the right-hand side of a Lark rule."""
        if not (isinstance(schema, Mapping) or schema is True):
            raise InputError("the schema is not a JSON object; give one, such as {}")
        if (plain := restated({} if schema is True else schema)) is False:
            raise InputError("the schema allows no value at all; give another")
        return "%json " + json.dumps({**plain, "x-guidance": LAYOUT})

    def start(self, model: Target) -> "LarkState":
        """Return the initial state.

        The first call compiles the grammar, and later calls copy the result.
        """
        from llguidance import LLMatcher

        if not model.eos_ids:
            raise InputError("the model has no EOS token to end a reply with; drop the schema")
        key = model.args.vocab_size, model.eos_ids
        if key not in self._starts:
            vocabulary, byte_ids = _vocabulary(self._tokenizer, *key)
            matcher = LLMatcher(vocabulary, self._grammar, log_level=0)
            self._starts[key] = LarkState(matcher, model.eos_ids, byte_ids)
        return self._starts[key].after(())


def compile_grammar(lark: str) -> str:
    """Compile a grammar. It needs no tokenizer, so a bad schema is refused before a model loads."""
    require("a JSON schema", "json", "llguidance")
    from llguidance import LLMatcher

    grammar = LLMatcher.grammar_from_lark(lark)
    if problem := LLMatcher.validate_grammar(grammar):
        cause = problem.strip().partition("\n")[0].partition("): ")[2] or problem.strip()
        raise InputError(f"unsupported schema ({cause[:300]}); simplify that part of it")
    return grammar


class _Spelling:
    """Our tokenizer, in the form that llguidance's TokenizerWrapper takes."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, eos_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = min(eos_ids)
        spellings = {i: b for i, b in tokenizer.token_bytes.items() if b and i not in eos_ids}
        self.special_token_ids = [i for i in range(size) if i not in spellings]
        self.tokens = [spellings.get(i) or f"<control_{i}>".encode() for i in range(size)]
        self.singles = {b[0]: i for i, b in sorted(spellings.items()) if len(b) == 1 and i < size}

    def __call__(self, text: str) -> list[int]:
        """Return ids that decode to exactly this text, without an implied leading space."""
        wanted = text.encode()
        encode = self._tokenizer.encode
        after_a_line = encode(f"\n{text}", bos=False)[len(encode("\n", bos=False)) :]
        for ids in (encode(text, bos=False), after_a_line):
            if b"".join(self.tokens[i] if i < len(self.tokens) else b"" for i in ids) == wanted:
                return ids
        return [self.singles[b] for b in wanted if b in self.singles]


@lru_cache(maxsize=2)
def _vocabulary(tokenizer: Tokenizer, size: int, eos_ids: frozenset[int]) -> Any:
    """Return llguidance's form of the tokenizer, and the token for each single byte."""
    from llguidance import LLTokenizer, TokenizerWrapper

    spelling = _Spelling(tokenizer, size, eos_ids)
    ends = sorted(i for i in eos_ids if i < size)
    return LLTokenizer(TokenizerWrapper(spelling), n_vocab=size, eos_token=ends), spelling.singles


class LarkState:
    """One reply's state in its grammar. Guesses are tried on copies of that state."""

    def __init__(self, matcher: Any, eos_ids: frozenset[int], byte_ids: dict[int, int]) -> None:
        self._matcher = matcher
        self._eos_ids = eos_ids
        self._byte_ids = byte_ids
        self._tried: dict[tuple[int, ...], tuple[Any, list[int]]] = {}
        _check(matcher)

    def __deepcopy__(self, memo: object) -> "LarkState":
        return self.after(())

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_accepting()

    def after(self, tokens: Sequence[int]) -> "LarkState":
        """Return a copy that has also consumed these tokens."""
        state = LarkState(self._matcher.deep_copy(), self._eos_ids, self._byte_ids)
        state.advance(tokens)
        return state

    def after_bytes(self, text: bytes) -> "LarkState":
        return self.after([self._byte_ids[byte] for byte in text if byte in self._byte_ids])

    def masked(self, logits: np.ndarray, path: Sequence[int]) -> np.ndarray:
        if path:
            return self.after(path).masked(logits, ())
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        _check(self._matcher)
        return np.where(np.unpackbits(bits, count=len(logits), bitorder="little"), logits, -np.inf)

    def advance(self, tokens: Sequence[int]) -> None:
        self._tried.clear()
        self._matcher.consume_tokens([token for token in tokens if token not in self._eos_ids])
        _check(self._matcher)

    def allows(self, path: tuple[int, ...]) -> bool:
        matcher, forced = self._after(path[:-1])
        if forced:  # other tokens may give the same text, but the mask allows only this one
            return path[-1] == forced[0]
        return path[-1] not in self._eos_ids and matcher.validate_tokens([path[-1]]) == 1

    def forced(self, path: tuple[int, ...]) -> list[int]:
        return self._after(path)[1]

    def _after(self, path: tuple[int, ...]) -> tuple[Any, list[int]]:
        if path not in self._tried:
            matcher = (self._after(path[:-1])[0] if path else self._matcher).deep_copy()
            matcher.consume_tokens(list(path[-1:]))
            self._tried[path] = matcher, matcher.compute_ff_tokens()
        return self._tried[path]


def _check(matcher: Any) -> None:
    """Raise the matcher's error, if it has one. llguidance only records errors."""
    if matcher.is_error():
        cause = matcher.get_error().strip().partition("\n")[0]
        raise InputError(f"the schema cannot be followed ({cause[:300]}); simplify it")
