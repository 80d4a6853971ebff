"""The fields of a request body. An unsupported field that would change the answer is refused."""

import json
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from prompt_lookup.chat.grammars.wrappers import SCHEMA_FIELDS
from prompt_lookup.engine.query import DECODING_KEYS

Json = dict[str, Any]  # as a client sent it, or as it is sent back
SETTING_FIELDS = {*DECODING_KEYS, *SCHEMA_FIELDS}  # these are passed on to `Query`

# Fields of OpenAI's API and other servers that would change the answer, with their neutral values.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "adapters": ("",),
    "add_generation_prompt": (True,),
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "ebnf": (),
    "echo": (False,),
    "format": ("",),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "grammar": ("",),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_regex": (),
    "ignore_eos": (False,),
    "include_stop_str_in_output": (False,),
    "lora": ([],),
    "lora_path": (),
    "max_new_tokens": (),
    "min_tokens": (0,),
    "mirostat": (0,),
    "modalities": (["text"],),
    "moderation": (),
    "n_predict": (-1,),
    "regex": (),
    "repeat_penalty": (1,),
    "stop_token_ids": ([],),
    "structural_tag": (),
    "suffix": ("",),
    "top_a": (0,),
    "top_n_sigma": (-1, 0),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "web_search_options": (),
    "xtc_probability": (0,),
}
# These mean something on another of our routes, or in a line of a batch, but not on every route.
_ELSEWHERE = (
    "tools",
    "system",
    "instructions",
    "max_output_tokens",
    "output_format",
    "output_config",
    "prefill_response",
    "raw",
)


class Refusal(Exception):
    """An error to send to the client. `body` holds it in OpenAI's format."""

    # the length of a prompt that is too long, and the limit
    overflow: tuple[int, int] | None = None

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        kinds = {401: "authentication_error", 429: "rate_limit_error"}
        kind = "server_error" if status >= 500 else kinds.get(status, "invalid_request_error")
        self.message = message
        self.code = code
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


_Item = TypeVar("_Item")
# Without fail_fast, a long list of invalid items would create one error each, and take gigabytes.
_List = Annotated[list[_Item], Field(fail_fast=True)]
MOST_CHOICES = 16


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")


class _TextPart(_Object):
    type: Literal["text"]
    text: str


class _ContentPart(_Object):
    type: str
    text: Any = None
    refusal: str | None = None


class _Called(_Object):
    name: str
    arguments: Any = "{}"


class _ToolCall(_Object):
    id: str | None = None
    type: Literal["function"] | None = "function"
    function: _Called


class Turn(_Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: _List[_ContentPart] | str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None  # some clients send a thought back under this name
    tool_calls: _List[_ToolCall] | None = None
    tool_call_id: str | None = None


class Function(_Object):
    name: str = Field(pattern=r"^[\w.:-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(_Object):
    type: Literal["function"]
    function: Function


class _Prediction(_Object):
    type: Literal["content"]
    content: _List[_TextPart] | str


class _StreamOptions(_Object):
    include_usage: bool | None = None


class Body(_Object):
    """The sampling settings are extra fields, which `Query` validates."""

    model: str | None = None  # never read, because the server has only one model
    max_tokens: Any = None
    stop_sequences: _List[str] | None = None
    n: int | None = Field(None, ge=1, le=MOST_CHOICES)
    logprobs: Any = None
    top_logprobs: Any = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    prediction: _Prediction | None = None


class ChatBody(Body):
    messages: _List[Turn] = Field(min_length=1)
    system: _List[_ContentPart] | str | None = None
    tools: _List[_Tool] | None = None
    tool_choice: _Tool | Literal["none", "auto", "required"] | None = None
    parallel_tool_calls: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    # Clients use all of these fields to say how much the model should think.
    reasoning_effort: str | None = None
    reasoning: dict[str, Any] | None = None
    thinking: dict[str, Any] | bool | None = None
    enable_thinking: bool | None = None
    only_reads: bool | None = None  # our own name for max_tokens 0 on /v1/messages


class TextBody(Body):
    prompt: str | _List[int] | _List[str] | _List[_List[int]]
    suffix: str | None = None
    fills_in: bool = False  # our own field: use fill-in-the-middle tokens, even with no suffix


class Snippet(_Object):
    text: str
    filename: str | None = None


class InfillBody(Body):
    """The body of llama.cpp's /infill. `prompt` is the cursor's line, up to the cursor."""

    input_prefix: str = ""
    input_suffix: str = ""
    input_extra: _List[Snippet] | None = None
    prompt: str = ""
    n_predict: int | None = None
    n_cmpl: int | None = Field(None, ge=1, le=MOST_CHOICES)
    n_indent: int | None = None
    t_max_predict_ms: float | None = None
    response_fields: _List[str] | None = None


_Kind = TypeVar("_Kind", bound=Body)


def read_body(kind: type[_Kind], body: bytes) -> _Kind:
    try:
        request = kind.model_validate_json(body)  # this also refuses deep nesting
    except ValidationError as error:
        # Among a union's errors, the one with the deepest location is the most informative.
        first = max(error.errors(), key=lambda problem: len(problem["loc"]))
        path = [str(x) for x in first["loc"] if str(x).isdigit() or _is_field(str(x))]
        place = ".".join(path) or "the body"
        raise Refusal(f"{place}: {first['msg']}", path[0] if path else None) from None
    extras = request.model_extra or {}
    wrong = [k for k, same in _UNSUPPORTED.items() if extras.get(k) not in (None, *same)]
    wrong += [name for name in _ELSEWHERE if extras.get(name)]
    if wrong:
        message = f"{wrong[0]} is not supported with that value; leave it out"
        raise Refusal(message, wrong[0], "unsupported_parameter")
    return request


def shared_fields(body: dict[str, Any]) -> dict[str, Any]:
    """Return the fields that mean the same on another protocol's route as in a chat request."""
    own = {"messages", "tools", "tool_choice", "stream_options", "model", "only_reads"}
    names = {*ChatBody.model_fields, *SETTING_FIELDS, *_UNSUPPORTED} - own
    return {name: value for name, value in body.items() if name in names}


def translated(body: bytes, as_chat: Callable[[Any], dict[str, Any]]) -> ChatBody:
    """Parse another protocol's request. `as_chat` converts its JSON to a chat request."""
    try:
        chat = json.dumps(as_chat(from_json(body, allow_inf_nan=False)))
    except KeyError as error:
        raise Refusal(f"{error} is a missing field or an unknown value; fix the request") from None
    except (ValueError, TypeError, AttributeError) as error:
        raise Refusal(f"the request is malformed ({str(error)[:200]}); fix it") from None
    request = read_body(ChatBody, chat.encode())
    if (request.n or 1) > 1:
        raise Refusal("n: this route gives one reply; leave it out", "n", "unsupported_parameter")
    return request


def _is_field(step: str) -> bool:
    """Return True for a field name. Pydantic's paths also name the union member that it tried."""
    return step.isidentifier() and step.islower() and step not in ("str", "int", "bool")
