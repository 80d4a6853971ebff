"""Describe the body of an HTTP request as a `Query`, and build its `Request`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from prompt_lookup.chat.infill import (
    after_snippets,
    encode_infill,
    infill_ends,
    with_control_tokens,
)
from prompt_lookup.chat.lengths import all_text, check_length
from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.core.errors import ContextFullError, InputError, SettingError
from prompt_lookup.core.target import Target
from prompt_lookup.engine.building import build_request, encode, followed_by
from prompt_lookup.engine.query import Query, stop_strings, template_options
from prompt_lookup.engine.request import Request
from prompt_lookup.server import history, raw_body
from prompt_lookup.server.bodies import (
    SETTING_FIELDS,
    Body,
    ChatBody,
    InfillBody,
    Refusal,
    TextBody,
)

_MOST_TOOLS = 1000


@dataclass
class Plan:
    """A request, and what the server must know to read its replies."""

    query: Query
    request: Request
    context: int
    n: int = 1  # the number of replies
    only_reads: bool = False  # the client wants the prompt in the cache, and no reply
    is_truncated: bool = False  # some of an editor's extra context did not fit
    remarks: list[str] = field(default_factory=list)  # for the log


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except ContextFullError as error:
        refusal = Refusal(f"{param}: {error}", param, "context_length_exceeded")
        refusal.overflow = int(re.sub(r"\D", "", error.args[0])), error.args[1] - 1
        raise refusal from None
    except SettingError as error:
        raise Refusal(str(error), error.setting) from None
    except InputError as error:
        raise Refusal(f"{param}: {error}", param) from None
    except (UnicodeError, RecursionError) as error:
        raise Refusal(
            f"{param}: it cannot be read ({type(error).__name__}); simplify it", param
        ) from None


class Planner:
    def __init__(
        self,
        model: Target,
        tokenizer: Tokenizer,
        defaults: Query,
        control_tokens: bool = False,
    ) -> None:
        """`defaults` are the settings for a request that leaves them out."""
        self._control_tokens = control_tokens
        self._model = model
        self._tokenizer = tokenizer
        self.defaults = defaults
        self.context = model.args.max_position_embeddings

    def readable(self, body: bytes) -> bytes:
        """Return the bytes to parse. A body that would take too long to parse is refused."""
        with _blaming("messages"):
            raw_body.check_size(body, self.context)
        return raw_body.with_whole_characters(body)

    @_blaming("messages")
    def count(self, body: ChatBody) -> int:
        """Count the prompt's tokens. Far past the context, the count is a close estimate."""
        query = self._chat_query(body)
        try:
            return len(encode(query, self._model, self._tokenizer).prompt_ids)
        except ContextFullError:
            text = all_text([query.messages, query.tools, query.prefill_response])
            return len(body.messages) + sum(map(len, self._tokenizer.stretches(text)))

    @_blaming("response_format")
    def _query(self, body: Body) -> Query:
        """Return the defaults, updated with the settings that all routes share."""
        settings = body.model_dump(include=SETTING_FIELDS)
        if body.stop_sequences is not None:
            settings["stop"] = [*stop_strings(settings.get("stop") or ()), *body.stop_sequences]
        return self.defaults.updated(settings)

    def _chat_query(self, body: ChatBody) -> Query:
        query = self._query(body)
        if query.instruction:  # the instruction will be the last turn
            body.continue_final_message = False
        choice = body.tool_choice
        named = None if choice is None or isinstance(choice, str) else choice.function.name
        messages, prefix = history.messages_of(body)
        return replace(
            query.updated({"chat_template_kwargs": _template_options(body)}),
            messages=messages,
            system=None if body.system else query.system,
            prefill_response=prefix or query.prefill_response,
            tools=history.tools_of(body),
            must_call=bool(named) or choice == "required",
            only_tool=named,
            one_call=bool(named) or body.parallel_tool_calls is False,
        )

    def plan(self, body: Body) -> Plan:
        if isinstance(body, ChatBody):
            return self._chat(body)
        has_text = isinstance(body, TextBody) and isinstance(body.prompt, str)
        if self.defaults.system or self.defaults.prefill_response:
            raise InputError("system and prefill_response need a chat's route; drop them")
        if self.defaults.instruction and not has_text:
            raise InputError("an instruction can follow only a prompt's text; drop --prompt")
        if isinstance(body, TextBody):
            return self._text(body)
        assert isinstance(body, InfillBody)
        return self._infill(body)

    @_blaming("messages")
    def _chat(self, body: ChatBody) -> Plan:
        query = self._chat_query(body)
        if query.must_call and not query.callable_tools:
            raise Refusal("tool_choice asks for a tool that is not in tools; add it", "tool_choice")
        if len(query.callable_tools) > _MOST_TOOLS:
            raise Refusal(f"tools: there are over {_MOST_TOOLS}; send fewer", "tools")
        plan = self._plan(body, query)
        plan.only_reads = body.only_reads is True
        if n_parts := history.n_left_out(body):
            plan.remarks.append(f"parts with no text, such as pictures, left out: {n_parts}")
        return plan

    def add_grammar(self, plan: Plan) -> None:
        """Compile the plan's grammar.

        This can be slow, so it is a separate step, off the engine's thread.
        """
        with _blaming("tools" if plan.query.tools else "response_format"):
            plan.request = plan.request.with_grammar(plan.query, self._tokenizer)
            if plan.request.grammar:
                plan.request.grammar.start(self._model)

    @_blaming("prompt")
    def _text(self, body: TextBody) -> Plan:
        prompt: Any = body.prompt
        if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
            if len(prompt) > 1:
                raise InputError("several at once are not supported; send one")
            prompt = prompt[0]
        fills_in = body.suffix or body.fills_in
        if not (prompt or fills_in):
            raise InputError("it is empty; give it some text")
        if not isinstance(prompt, str):
            if fills_in:
                raise Refusal("suffix cannot follow token ids; send the prompt as text", "suffix")
            return self._raw(body, prompt)

        tokenizer = self._tokenizer
        prompt = followed_by(prompt, self.defaults.instruction)
        check_length(self._model, tokenizer, prompt, body.suffix)
        if fills_in:
            with _blaming("suffix"):
                ids, ends = encode_infill(tokenizer, prompt, body.suffix or "")
            return self._raw(body, ids, ends)
        spells = tokenizer.codec.control_names.search(prompt)
        if spells and self._control_tokens:
            ids = with_control_tokens(tokenizer, prompt)
            return self._raw(body, ids, infill_ends(tokenizer, ids) or None)
        plan = self._raw(body, tokenizer.encode(prompt))
        if spells:
            plan.remarks.append("its prompt spells control tokens, which needs --control-tokens")
        return plan

    @_blaming("input_prefix")
    def _infill(self, body: InfillBody) -> Plan:
        """Plan an infill. The oldest extra snippets are dropped until the rest fit."""
        prefix = body.input_prefix + body.prompt
        limit = body.max_tokens and self._query(body).max_tokens
        check_length(self._model, self._tokenizer, prefix, body.input_suffix)
        ids, ends = encode_infill(self._tokenizer, prefix, body.input_suffix)
        room = self.context - len(ids) - min(limit or 256, self.context // 4)
        snippets = [(each.filename or "", each.text) for each in body.input_extra or ()]
        ids, n_kept = after_snippets(self._tokenizer, ids, snippets, room)
        plan = self._raw(body, ids, ends)
        plan.only_reads = body.n_predict == 0
        plan.is_truncated = n_kept < len(snippets)
        if plan.is_truncated:
            plan.remarks.append(f"{len(snippets) - n_kept} of its extra snippets did not fit")
        return plan

    def _raw(self, body: Body, ids: list[int], ends: list[str] | None = None) -> Plan:
        """Plan a reply that continues these ids. For an infill, `ends` lists its end markers."""
        query = self._query(body)
        query = replace(query, stop=(*query.stop, *(ends or ())))
        return self._plan(body, query, Request(ids, continues=True, is_keystroke=ends is not None))

    def _plan(self, body: Body, query: Query, encoded: Request | None = None) -> Plan:
        request = build_request(query, self._model, self._tokenizer, encoded, defer_grammar=True)
        request = replace(request, prediction=self._prediction(body))
        return Plan(query, request, self.context, body.n or 1)

    def _prediction(self, body: Body) -> list[int]:
        parts = body.prediction.content if body.prediction else ""
        text = parts if isinstance(parts, str) else "".join(part.text for part in parts)
        prediction: list[int] = []
        for ids in self._tokenizer.stretches(text):
            prediction += ids
            if len(prediction) >= self.context:
                message = "prediction: it is longer than the model's context; shorten it"
                raise Refusal(message, "prediction", "context_length_exceeded")
        return prediction


def _template_options(body: ChatBody) -> dict[str, Any]:
    """Return the chat template's options, including the protocols' own fields for thinking."""
    options = dict(body.chat_template_kwargs or {})
    reasoning = body.reasoning or {}
    if effort := body.reasoning_effort or reasoning.get("effort"):
        options["reasoning_effort"] = effort
    thinking = body.thinking
    thinks = thinking.get("type") != "disabled" if isinstance(thinking, dict) else thinking
    return template_options(options, thinks, body.enable_thinking, reasoning.get("enabled"))
