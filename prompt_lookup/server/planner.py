"""From the body of an HTTP request to a `Request`. Whatever can be refused is refused here."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from prompt_lookup.chat.grammars.wrappers import schema_among
from prompt_lookup.chat.infill import (
    after_snippets,
    encode_infill,
    infill_ends,
    with_control_tokens,
)
from prompt_lookup.chat.lengths import all_text, check_length
from prompt_lookup.chat.prompts import Prompt, chat_prompt
from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.core.errors import ContextFullError, InputError, SettingError
from prompt_lookup.core.target import Target
from prompt_lookup.engine.request import SETTINGS, Request
from prompt_lookup.server import history, raw_body
from prompt_lookup.server.bodies import Body, ChatBody, InfillBody, Refusal, TextBody

_MOST_STOPS = 16
_LONGEST_STOP = 256
_MOST_TOOLS = 1000


@dataclass
class Plan:
    """A request, and what the server must know to read its replies."""

    request: Request
    context: int
    n: int = 1  # how many replies
    schema: Any = None
    must_call: bool = False
    only_reads: bool = False  # the client wants the prompt in the cache, and no reply
    is_truncated: bool = False  # some of an editor's extra context did not fit
    remarks: list[str] = field(default_factory=list)  # for the log

    @property
    def has_tools(self) -> bool:
        return bool(self.request.reply_format and self.request.reply_format.tools)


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
        defaults: Mapping[str, Any],
        control_tokens: bool = False,
    ) -> None:
        """`defaults` are the settings for a request that leaves them out."""
        self._control_tokens = control_tokens
        self._model = model
        self._tokenizer = tokenizer
        self._defaults = defaults
        self.context = model.args.max_position_embeddings

    def readable(self, body: bytes) -> bytes:
        """The bytes to parse. A body that would take long to parse is refused."""
        with _blaming("messages"):
            raw_body.check_size(body, self.context)
        return raw_body.with_whole_characters(body)

    def count(self, request: ChatBody) -> int:
        """The tokens of the prompt. For one far past the context, that is a close estimate."""
        with _blaming("messages"):
            try:
                return len(self._encode(request).ids)
            except ContextFullError:
                messages, prefix = history.messages_of(request)
                text = all_text([messages, history.tools_of(request), prefix])
                return len(messages) + sum(map(len, self._tokenizer.stretches(text)))

    def _encode(self, request: ChatBody) -> Prompt:
        messages, prefix = history.messages_of(request)
        if prefix and self._is_held(request):
            raise InputError("a schema cannot go on from the assistant's text; drop that turn")
        tools = history.tools_of(request)
        return chat_prompt(
            self._model,
            self._tokenizer,
            messages,
            tools=tools,
            prefix=prefix,
            options=_template_options(request, self._defaults.get("chat_template_kwargs") or {}),
            holds_calls=bool(tools) and self._is_held(request),
        )

    def _is_held(self, request: ChatBody) -> bool:
        """Whether a grammar decides the whole answer."""
        has_schema = self._schema(request) is not None
        return has_schema or request.tool_choice not in (None, "auto", "none")

    def _schema(self, request: Body) -> Any:
        with _blaming("response_format"):
            own = schema_among(vars(request))
        return self._defaults.get("json_schema") if own is None else own

    def plan(self, body: Body) -> Plan:
        if isinstance(body, ChatBody):
            return self._chat(body)
        if isinstance(body, TextBody):
            return self._text(body)
        assert isinstance(body, InfillBody)
        return self._infill(body)

    def _chat(self, body: ChatBody) -> Plan:
        choice = body.tool_choice
        named = None if choice is None or isinstance(choice, str) else choice.function.name
        offered = [] if choice == "none" else body.tools or []
        functions = [tool.function for tool in offered if named in (None, tool.function.name)]
        required = bool(named) or choice == "required"
        if required and not functions:
            raise Refusal("tool_choice asks for a tool that is not in tools; add it", "tool_choice")
        if len(functions) > _MOST_TOOLS:
            raise Refusal(f"tools: there are over {_MOST_TOOLS}; send fewer", "tools")
        with _blaming("messages"):
            prompt = self._encode(body)
            assert prompt.reply_format
            plan = self._plan(body, prompt)
        plan.only_reads = body.only_reads is True
        if n_parts := history.n_left_out(body):
            plan.remarks.append(f"parts with no text, such as pictures, left out: {n_parts}")
        if functions:
            tools = {function.name: function.parameters for function in functions}
            one_call = bool(named) or body.parallel_tool_calls is False
            reply_format = replace(prompt.reply_format, tools=tools, one_call=one_call)
            # Where a grammar holds the whole answer, a stop string could only cut a call short.
            stop = () if self._is_held(body) else plan.request.stop
            plan.request = replace(plan.request, reply_format=reply_format, stop=stop)
            plan.must_call = required
        return plan

    def add_grammar(self, plan: Plan) -> None:
        """This may take long, so it is a step of its own, and leaves none of that to the engine."""
        with _blaming("tools" if plan.has_tools else "response_format"):
            plan.request = plan.request.held_to(self._tokenizer, plan.schema, plan.must_call)
            if plan.request.grammar:
                plan.request.grammar.start(self._model)

    def _text(self, request: TextBody) -> Plan:
        prompt: Any = request.prompt
        if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
            if len(prompt) > 1:
                raise Refusal("prompt: several at once are not supported; send one", "prompt")
            prompt = prompt[0]
        with _blaming("prompt"):
            if not (prompt or request.suffix or request.fills_in):
                raise InputError("it is empty; give it some text")
            if isinstance(prompt, str):
                check_length(self._model, self._tokenizer, prompt, request.suffix)
        if request.suffix or request.fills_in:
            with _blaming("suffix"):
                if not isinstance(prompt, str):
                    raise InputError("it cannot go with ids; send the prompt as text")
                ids, ends = encode_infill(self._tokenizer, prompt, request.suffix or "")
            return self._keystroke(request, ids, ends)
        with _blaming("prompt"):
            spells = isinstance(prompt, str) and self._tokenizer.codec.control_names.search(prompt)
            if spells and self._control_tokens:
                ids = with_control_tokens(self._tokenizer, prompt)
                if ends := infill_ends(self._tokenizer, ids):
                    return self._keystroke(request, ids, ends)
            else:
                ids = self._tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
            if not all(0 <= token < self._model.args.vocab_size for token in ids):
                raise InputError("it has ids that the model lacks; send text")
            plan = self._plan(request, Prompt(ids, continues=True))
        if spells and not self._control_tokens:
            plan.remarks.append("its prompt spells control tokens, which needs --control-tokens")
        return plan

    def _infill(self, body: InfillBody) -> Plan:
        """The oldest of the extra snippets are left out, until the rest fit the context."""
        prefix = body.input_prefix + body.prompt
        tokenizer = self._tokenizer
        with _blaming("input_prefix"):
            check_length(self._model, tokenizer, prefix, body.input_suffix)
            ids, ends = encode_infill(tokenizer, prefix, body.input_suffix)
            room = self.context - len(ids) - min(body.max_tokens or 256, self.context // 4)
            snippets = [(each.filename or "", each.text) for each in body.input_extra or ()]
            ids, n_kept = after_snippets(tokenizer, ids, snippets, room)
        plan = self._keystroke(body, ids, ends)
        plan.only_reads = body.n_predict == 0
        plan.is_truncated = n_kept < len(snippets)
        if plan.is_truncated:
            plan.remarks.append(f"{len(snippets) - n_kept} of its extra snippets did not fit")
        return plan

    def _keystroke(self, body: Body, ids: list[int], ends: list[str]) -> Plan:
        with _blaming("prompt"):
            plan = self._plan(body, Prompt(ids, continues=True))
        plan.request = replace(plan.request, stop=[*plan.request.stop, *ends], is_keystroke=True)
        return plan

    def _plan(self, body: Body, prompt: Prompt) -> Plan:
        settings = {**self._defaults, **_settings(body)}
        request = Request.to(self._model, prompt, settings, self._prediction(body))
        return Plan(request, self.context, body.n or 1, self._schema(body))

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


def _settings(body: Body) -> dict[str, Any]:
    """Those that it states, under our names."""
    stop = [body.stop] if isinstance(body.stop, str) else body.stop or []
    stop = [*stop, *(body.stop_sequences or ())]
    if len(stop) > _MOST_STOPS or any(len(text) > _LONGEST_STOP for text in stop):
        most = f"{_MOST_STOPS} strings of {_LONGEST_STOP} characters"
        raise Refusal(f"stop: it takes at most {most}; send fewer or shorter ones", "stop")
    settings = body.model_dump(include=set(SETTINGS) & set(Body.model_fields)) | {
        "temp": body.temperature,
        "max_tokens": body.max_completion_tokens or body.max_tokens,
        "seed": body.seed and body.seed % 2**63,
        "top_k": body.top_k and max(body.top_k, 0),  # other servers take -1 for none
        "stop": [text for text in stop if text],
        "logprobs": _logprobs(body),
    }
    return {name: value for name, value in settings.items() if value is not None}


def _logprobs(body: Body) -> int | None:
    """A chat asks with `true` and `top_logprobs`, and a completion with a number."""
    if body.logprobs is None or body.logprobs is False:
        if body.top_logprobs:
            raise Refusal("top_logprobs needs logprobs; set that to true", "top_logprobs")
        return None
    return body.top_logprobs or 0 if body.logprobs is True else body.logprobs


def _template_options(request: ChatBody, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """What a chat template may read, with each way of asking for thought under the usual names."""
    options = dict(request.chat_template_kwargs or {})
    reasoning = request.reasoning or {}
    thinking = request.thinking
    if effort := request.reasoning_effort or reasoning.get("effort"):
        options["reasoning_effort"] = effort
    wishes = [options.get("enable_thinking"), options.get("thinking"), request.enable_thinking]
    wishes += [thinking.get("type") != "disabled" if isinstance(thinking, dict) else thinking]
    wishes += [
        reasoning.get("enabled"),
        False if options.get("reasoning_effort") == "none" else None,
    ]
    if stated := [wish for wish in wishes if isinstance(wish, bool)]:
        options["enable_thinking"] = options["thinking"] = all(stated)
    return {**defaults, **options}
