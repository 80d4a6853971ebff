"""Constrain a reply's answer and tool calls to their schemas, while leaving its thought free."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from prompt_lookup.chat.grammars.grammar import Grammar, LarkState
from prompt_lookup.chat.replies.call_grammar import call_rules
from prompt_lookup.chat.replies.lark import literal
from prompt_lookup.chat.replies.reply_format import ReplyFormat
from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.core.errors import InputError
from prompt_lookup.core.sampling import Constraint
from prompt_lookup.core.target import Target

_TAIL = 64  # bytes of text that are enough to find any marker
_ROOM_FOR_AN_ANSWER = 2048  # tokens that a thought must leave, or half of the limit if that is less


def constraint_for(
    tokenizer: Tokenizer,
    reply_format: ReplyFormat | None,
    schema: Any,
    must_call: bool,
    max_tokens: int,
) -> Constraint | None:
    has_tools = bool(reply_format and reply_format.tools and not reply_format.format.parser)
    if schema is None and not has_tools:
        return None
    thinks = reply_format and (reply_format.open_thought or reply_format.possible_thought)
    if not reply_format or not (has_tools or thinks or reply_format.format.answer):
        return Grammar(tokenizer, schema)
    rules = call_rules(tokenizer, reply_format, lax=not must_call) if has_tools else ""
    if schema is None and not must_call:
        return _FreeUntilACall(tokenizer, reply_format, rules)
    bodies = ["calls"] * has_tools
    if not must_call:
        bodies.append(f"{literal(tokenizer, reply_format.format.answer)} answer")
        rules += f"\nanswer: {Grammar.json_rule(schema)}"
    rules = f"body: {' | '.join(bodies)}\n{rules}"
    longest_thought = max(max_tokens // 2, max_tokens - _ROOM_FOR_AN_ANSWER)
    return _ConstrainedAfterThought(tokenizer, reply_format, rules, longest_thought)


@dataclass(frozen=True)
class _Position:
    """A reply's state after some token."""

    tail: bytes = b""  # the last bytes since any marker
    has_begun: bool = False  # the answer has begun, so a thought can no longer open
    thought_end: bytes = b""  # the marker that ends the current thought
    grammar: LarkState | None = None  # the grammar that currently constrains the reply
    must_go_on: bool = False
    n_thought: int = 0  # the number of tokens in the thought


class _FreeUntilACall:
    """Constrains only tool calls that open outside a thought. All other text is free."""

    def __init__(self, tokenizer: Tokenizer, reply_format: ReplyFormat, rules: str) -> None:
        self._tokenizer = tokenizer
        self._reply_format = reply_format
        opened = Grammar(tokenizer, lark=f"start: opened\n{rules}")
        # For each opener: the call's grammar, and the part of the opener that the grammar must
        # consume.
        self._grammars = {opener.encode(): (opened, b"") for opener in reply_format.format.openers}
        if (inner := b"<function=") in self._grammars:
            self._grammars[inner] = Grammar(tokenizer, lark=f"start: call\n{rules}"), inner

    def start(self, model: Target) -> "_Watcher":
        for grammar, _ in self._grammars.values():
            grammar.start(model)  # compile now, so that no pass has to wait for it
        reply_format = self._reply_format
        end = reply_format.open_thought.end if reply_format.open_thought else ""
        tail = "" if reply_format.in_answer else reply_format.format.header
        return _Watcher(self, model, _Position(tail.encode(), reply_format.in_answer, end.encode()))

    def next(self, place: _Position, token: int, model: Target) -> _Position:
        if place.grammar:
            return _in_call(place.grammar.after([token]))
        format = self._reply_format.format
        tail = place.tail + self._tokenizer.spelling(token)
        for opening, end in () if place.thought_end else format.thoughts:
            marker = opening.encode()
            may_open = not place.has_begun
            if marker in tail if format.has_channels else may_open and _begins(tail, marker):
                place = _Position(thought_end=end.encode())
                tail = tail.partition(marker)[2]
                break
            if may_open and marker.startswith(tail.lstrip()):
                return replace(place, tail=tail.lstrip())
        if place.thought_end:
            if place.thought_end not in tail:
                return replace(place, tail=tail[-_TAIL:])
            tail = tail.partition(place.thought_end)[2]
        for opener, (grammar, own) in self._grammars.items():
            if opener in tail:
                # The opener's token may extend into the call. If no call can begin that way, the
                # text is prose.
                tail = tail.partition(opener)[2]
                with suppress(InputError):
                    return _in_call(grammar.start(model).after_bytes(own + tail))
        return _Position(tail[-_TAIL:], has_begun=True)


def _begins(tail: bytes, marker: bytes) -> bool:
    return tail.lstrip().startswith(marker)


def _in_call(call: LarkState) -> _Position:
    return _Position(has_begun=True, grammar=None if call.is_complete else call)


class _ConstrainedAfterThought:
    """Constrains the whole reply to the rule `body`, except for an optional thought before it."""

    def __init__(
        self, tokenizer: Tokenizer, reply_format: ReplyFormat, rules: str, longest: int
    ) -> None:
        """A thought is closed after `longest` tokens, so that there is room for the answer."""
        self._longest = longest
        self.is_json = not reply_format.tools
        self._tokenizer = tokenizer
        self._reply_format = reply_format
        thought = reply_format.possible_thought
        opening = f" | {literal(tokenizer, thought.opening)}" if thought else ""
        self._first = Grammar(tokenizer, lark=f"start: body{opening}\n{rules}")
        lead = literal(tokenizer, reply_format.format.header) or r"/\n{1,2}/?"
        self._after_thought = Grammar(tokenizer, lark=f"start: {lead} body\n{rules}")

    def start(self, model: Target) -> "_Watcher":
        self._after_thought.start(model)  # compile now, so that no pass has to wait for it
        if thought := self._reply_format.open_thought:
            place = _Position(thought_end=thought.end.encode(), must_go_on=True)
        else:
            place = _Position(grammar=self._first.start(model))
        return _Watcher(self, model, place)

    def next(self, place: _Position, token: int, model: Target) -> _Position:
        tail = place.tail + self._tokenizer.spelling(token)
        if place.grammar and not place.thought_end:
            thought = None if place.has_begun else self._reply_format.possible_thought
            if thought and tail == thought.opening.encode():
                return _Position(thought_end=thought.end.encode(), must_go_on=True)
            may_open = bool(thought and thought.opening.encode().startswith(tail))
            return _Position(tail * may_open, not may_open, grammar=place.grammar.after([token]))
        if place.thought_end in tail:
            return _Position(has_begun=True, grammar=self._after_thought.start(model))
        closing = place.grammar and place.grammar.after([token])
        if place.n_thought == self._longest:
            end = literal(self._tokenizer, place.thought_end.decode())
            closing = Grammar(self._tokenizer, lark=f"start: {end}").start(model)
        return replace(place, tail=tail[-_TAIL:], grammar=closing, n_thought=place.n_thought + 1)


class _Watcher:
    """One reply's state under either constraint.

    A `path` is some guesses beyond the reply's end.
    """

    def __init__(
        self, owner: _FreeUntilACall | _ConstrainedAfterThought, model: Target, place: _Position
    ) -> None:
        self._owner = owner
        self._model = model
        self._places: dict[tuple[int, ...], _Position] = {(): place}

    def __deepcopy__(self, memo: object) -> "_Watcher":
        return _Watcher(self._owner, self._model, self._places[()])

    def masked(self, logits: np.ndarray, path: Sequence[int]) -> np.ndarray:
        place = self._after(tuple(path))
        if place.must_go_on:
            logits = logits.copy()
            logits[[token for token in self._model.eos_ids if token < len(logits)]] = -np.inf
        return place.grammar.masked(logits, ()) if place.grammar else logits

    def advance(self, tokens: Sequence[int]) -> None:
        self._places = {(): self._after(tuple(tokens))}

    def allows(self, path: tuple[int, ...]) -> bool:
        grammar = self._after(path[:-1]).grammar
        return not grammar or grammar.allows(path[-1:])

    def forced(self, path: tuple[int, ...]) -> list[int]:
        grammar = self._after(path).grammar
        return grammar.forced(()) if grammar else []

    def _after(self, path: tuple[int, ...]) -> _Position:
        if path not in self._places:
            self._places[path] = self._owner.next(self._after(path[:-1]), path[-1], self._model)
        return self._places[path]
