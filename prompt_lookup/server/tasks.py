"""From a request to all that the worker needs. Whatever can be refused is refused here."""

import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from prompt_lookup import ContextFullError, Grammar, InputError, Sampler, Target, Tokenizer
from prompt_lookup.batching.jobs import Order
from prompt_lookup.sampling import Adjusted, Constraint
from prompt_lookup.server import history
from prompt_lookup.server.call_grammar import OnceOpened, call_rules
from prompt_lookup.server.calls import THOUGHTS
from prompt_lookup.server.requests import ChatRequest, Refusal, Request, TextRequest

_MOST_STOPS, _LONGEST_STOP, _MOST_LOGPROBS, _MOST_TOOLS = 16, 256, 20, 1000
_NEVER = -1e9  # a bias that no logit makes up for


@dataclass
class Task:
    prompt_ids: list[int]
    max_tokens: int
    context: int
    sampler: Sampler
    stop: list[str]
    n: int = 1  # how many replies
    logprobs: int | None = None  # how many other tokens to score beside each one
    grammar: Constraint | None = None
    prediction: list[int] = field(default_factory=list)
    is_continued: bool = False  # the reply goes on from the client's own text
    call_style: str = ""  # if the reply may call tools
    schemas: dict[str, Any] = field(default_factory=dict)  # those tools' parameters, by name
    one_call: bool = False
    thinking: bool = False  # the layout has opened the model's thoughts for it

    def order(self, choice: int) -> Order:
        """Each of several replies has the next seed."""
        sampler = replace(self.sampler, seed=(self.sampler.seed + choice) % 2**63)
        settings = self.max_tokens, sampler, self.stop, self.grammar, self.prediction
        return Order(self.prompt_ids, *settings, continues=self.is_continued)


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except ContextFullError as error:
        refusal = Refusal(f"{param}: {error}", param, "context_length_exceeded")
        refusal.overflow = int(re.sub(r"\D", "", error.args[0])), error.args[1] - 1
        raise refusal from None
    except InputError as error:
        raise Refusal(f"{param}: {error}", param) from None
    except (UnicodeError, RecursionError) as error:
        raise Refusal(
            f"{param}: it cannot be read ({type(error).__name__}); simplify it", param
        ) from None


class Planner:
    def __init__(
        self, model: Target, tokenizer: Tokenizer, sampling: Mapping[str, Any], max_tokens: int
    ) -> None:
        self._tokenizer, self._sampling, self._max_tokens = tokenizer, sampling, max_tokens
        self._context, self._vocab_size = model.args.max_position_embeddings, model.args.vocab_size

    def count(self, request: ChatRequest) -> int:
        """The tokens of the prompt. For one far past the context, that is a close estimate."""
        with _blaming("messages"):
            try:
                return len(self._encode(request)[0])
            except ContextFullError:
                messages, prefix = history.messages_of(request)
                text = history.all_text(messages, history.tools_of(request), prefix)
                return len(messages) + sum(map(len, self._tokenizer.stretches(text)))

    def _encode(self, request: ChatRequest) -> tuple[list[int], bool]:
        """The prompt, and whether it ends in the middle of the reply."""
        (messages, prefix), tools = history.messages_of(request), history.tools_of(request)
        self._tokenizer.check_length(history.all_text(messages, tools, prefix), self._context)
        if len(messages) >= self._context:
            raise ContextFullError(f"over {len(messages):,}", self._context)
        options = _template_options(request)
        ids = self._tokenizer.encode_chat(messages, tools=tools, prefix=prefix, options=options)
        # A grammar leaves no room for thoughts, so there we end them too.
        may_think = options.get("enable_thinking") is not False and not _is_held_throughout(request)
        if self._ends_in_a_thought(ids) and not (may_think or prefix):
            end = self._tokenizer.vocabulary.get("</think>")
            ids += self._tokenizer.encode("</think>", bos=False) if end is None else [end]
        return ids, bool(prefix)

    def _ends_in_a_thought(self, ids: list[int]) -> bool:
        return b"".join(map(self._tokenizer.spelling, ids[-6:])).rstrip().endswith(b"<think>")

    def chat(self, request: ChatRequest) -> Task:
        tokenizer, choice = self._tokenizer, request.tool_choice
        with _blaming("messages"):
            prompt_ids, is_continued = self._encode(request)
            if is_continued and _is_held_throughout(request):
                raise InputError("a schema cannot go on from the assistant's text; drop that turn")
            banned = []  # some templates have no switch, so the model must not open a thought
            if _template_options(request).get("enable_thinking") is False:
                banned = [tokenizer.vocabulary[x] for x in THOUGHTS if x in tokenizer.vocabulary]
            task = self._task(request, prompt_ids, banned)
        task.is_continued, task.thinking = is_continued, self._ends_in_a_thought(prompt_ids)

        named = None if choice is None or isinstance(choice, str) else choice.function.name
        offered = [] if choice == "none" else request.tools or []
        functions = [tool.function for tool in offered if named in (None, tool.function.name)]
        required = bool(named) or choice == "required"
        if required and not functions:
            raise Refusal("tool_choice asks for a tool that is not in tools; add it", "tool_choice")
        if len(functions) > _MOST_TOOLS:
            raise Refusal(f"tools: there are over {_MOST_TOOLS}; send fewer", "tools")
        if not functions:
            return task
        task.call_style = tokenizer.call_style
        task.schemas = {function.name: function.parameters for function in functions}
        task.one_call = bool(named) or request.parallel_tool_calls is False
        with _blaming("tools"):
            rules = call_rules(tokenizer, functions, task.one_call, lax=not required)
            if required or task.grammar:
                answer = (
                    "" if required else f" | answer\nanswer: {Grammar.json_rule(_schema(request))}"
                )
                task.grammar, task.stop = (
                    Grammar(tokenizer, lark=f"start: calls{answer}\n{rules}"),
                    [],
                )
            else:
                task.grammar = OnceOpened(tokenizer, rules, task.thinking)
        return task

    def text(self, request: TextRequest) -> Task:
        prompt: Any = request.prompt
        if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
            if len(prompt) > 1:
                raise Refusal("prompt: several at once are not supported; send one", "prompt")
            prompt = prompt[0]
        with _blaming("prompt"):
            if not (prompt or request.suffix):
                raise InputError("it is empty; give it some text")
            if isinstance(prompt, str):
                self._tokenizer.check_length(prompt + (request.suffix or ""), self._context)
        ends: list[str] = []
        if request.suffix:
            with _blaming("suffix"):
                if not isinstance(prompt, str):
                    raise InputError("it cannot go with ids; send the prompt as text")
                prompt, ends = self._tokenizer.encode_infill(prompt, request.suffix)
        with _blaming("prompt"):
            prompt = self._tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
            if not all(0 <= token < self._vocab_size for token in prompt):
                raise InputError("it has ids that the model lacks; send text")
            task = self._task(request, prompt, [])
        task.is_continued, task.stop = True, task.stop + ends
        return task

    def _task(self, request: Request, prompt_ids: list[int], banned: list[int]) -> Task:
        if len(prompt_ids) >= self._context:
            raise ContextFullError(f"{len(prompt_ids):,}", self._context)
        limit = request.max_completion_tokens or request.max_tokens or self._max_tokens
        stop = [request.stop] if isinstance(request.stop, str) else request.stop or []
        if len(stop) > _MOST_STOPS or any(len(text) > _LONGEST_STOP for text in stop):
            most = f"{_MOST_STOPS} strings of {_LONGEST_STOP} characters"
            raise Refusal(f"stop: it takes at most {most}; send fewer or shorter ones", "stop")
        sampler = self._sampler(request, len(prompt_ids), banned)
        task = Task(prompt_ids, limit, self._context, sampler, [text for text in stop if text])
        task.n, task.logprobs = request.n or 1, _logprobs(request)
        with _blaming("response_format"):
            if (schema := _schema(request)) is not None:
                task.grammar = Grammar(self._tokenizer, schema)
        if request.prediction:
            parts = request.prediction.content
            text = parts if isinstance(parts, str) else "".join(part.text for part in parts)
            for ids in self._tokenizer.stretches(text):
                task.prediction += ids
                if len(task.prediction) >= self._context:
                    message = "prediction: it is longer than the model's context; shorten it"
                    raise Refusal(message, "prediction", "context_length_exceeded")
        return task

    def _sampler(self, request: Request, prompt_length: int, banned: list[int]) -> Sampler:
        asked: Any = request.model_dump(include=set(self._sampling)) | {"temp": request.temperature}
        settings = {k: v if asked[k] is None else asked[k] for k, v in self._sampling.items()}
        seed = secrets.randbits(32) if settings["seed"] is None else settings["seed"]
        plain = Sampler(**settings | {"seed": seed % 2**63, "top_k": max(settings["top_k"], 0)})
        bias = dict.fromkeys(banned, _NEVER)
        for key, value in (request.logit_bias or {}).items():
            is_id = key.isdecimal() and len(key) < 10 and int(key) < self._vocab_size
            if not (is_id and type(value) in (int, float) and -100 <= value <= 100):
                message = (
                    "logit_bias: give the model's own ids, each with a number from -100 to 100"
                )
                raise Refusal(message, "logit_bias")
            bias[int(key)] = value
        frequency, presence = request.frequency_penalty or 0, request.presence_penalty or 0
        if not (bias or frequency or presence):
            return plain
        return Adjusted(
            **asdict(plain),
            prompt_length=prompt_length,
            frequency_penalty=frequency,
            presence_penalty=presence,
            bias=tuple(bias.items()),
        )


def _logprobs(request: Request) -> int | None:
    """A chat asks with `true` and `top_logprobs`, and a completion with a number."""
    if request.logprobs is None or request.logprobs is False:
        if request.top_logprobs:
            raise Refusal("top_logprobs needs logprobs; set that to true", "top_logprobs")
        return None
    n = request.top_logprobs or 0 if request.logprobs is True else request.logprobs
    if not 0 <= n <= _MOST_LOGPROBS:
        raise Refusal(f"logprobs: use a number from 0 to {_MOST_LOGPROBS}", "logprobs")
    return n


def _template_options(request: ChatRequest) -> dict[str, Any]:
    """What a chat template may read, with each way of asking for thought under the usual names."""
    options = dict(request.chat_template_kwargs or {})
    reasoning, thinking = request.reasoning or {}, request.thinking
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
    return options


def _is_held_throughout(request: ChatRequest) -> bool:
    """Whether a grammar decides the reply from its first token on."""
    has_format = request.response_format and request.response_format.type != "text"
    return bool(has_format) or request.tool_choice not in (None, "auto", "none")


def _schema(request: Request) -> Any:
    wanted = request.response_format
    if not wanted or wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return {"type": "object"}
    if not wanted.json_schema:
        raise InputError("its json_schema is missing; give one with a schema")
    return wanted.json_schema.value
