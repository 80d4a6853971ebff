"""A line of a batch in our own form, as a `Request`."""

from collections.abc import Mapping
from typing import Any

from prompt_lookup.chat.grammars.wrappers import schema_among
from prompt_lookup.chat.prompts import Prompt, chat_prompt, raw_prompt
from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.core.errors import InputError
from prompt_lookup.core.target import Target
from prompt_lookup.engine.request import SETTINGS, Request

_OF_THE_PROMPT = ("system", "raw", "json_schema", "chat_template_kwargs", "prefill_response")
_OUR_NAMES = {"temperature": "temp", "top_logprobs": "logprobs"}
_OUR_NAMES["max_completion_tokens"] = "max_tokens"
LINE_SETTINGS = (*_OF_THE_PROMPT, *SETTINGS, *_OUR_NAMES, "response_format")
LABELS = ("id", "custom_id", "metadata")  # these come back in the result
_KEYS = (*LABELS, "prompt", "messages", "model", *LINE_SETTINGS)
ENVELOPE = (*LABELS, "method", "url", "body")  # the keys of a line in OpenAI's form


def is_request(line: Mapping[str, Any]) -> bool:
    """In either form, and not a record that only shares a key with one."""
    if isinstance(line.get("body"), Mapping):
        return line.keys() <= {*ENVELOPE}
    return bool(line.keys() & {"prompt", "messages"}) and line.keys() <= {*_KEYS}


def request_of(
    line: object,
    defaults: Mapping[str, Any],
    model: Target,
    tokenizer: Tokenizer,
    instruction: str | None = None,
) -> Request:
    """The `instruction` follows the user's last words."""
    if not isinstance(line, Mapping):
        raise InputError('this is not an object; give one like {"prompt": "..."}')
    check_keys(line, _KEYS)
    asked = in_our_names(defaults) | in_our_names(line)
    if not isinstance(options := asked.get("chat_template_kwargs", {}), Mapping):
        raise InputError('chat_template_kwargs is not an object; give one like {"name": true}')
    asked["chat_template_kwargs"] = {**(defaults.get("chat_template_kwargs") or {}), **options}
    prefix = asked.get("prefill_response")
    schema = asked.get("json_schema")
    if prefix and (schema is not None or asked.get("raw") or not isinstance(prefix, str)):
        raise InputError("prefill_response must be text, with no schema and not raw; drop it")
    request = Request.to(model, _prompt(asked, instruction, model, tokenizer), asked)
    return request.held_to(tokenizer, schema)


def check_keys(settings: Mapping[str, Any], known: tuple[str, ...]) -> None:
    if unknown := [key for key in settings if key not in known]:
        raise InputError(f"there is no setting {unknown[0]!r:.40}; use {', '.join(known)}")


def followed_by(text: str, instruction: str) -> str:
    return f"{text.rstrip()}\n\n{instruction}"


def in_our_names(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Without the settings that are null, and with OpenAI's names translated."""
    stated = {name: value for name, value in settings.items() if value is not None}
    for theirs, ours in _OUR_NAMES.items():
        if theirs in stated:
            stated[ours] = stated.pop(theirs)
    if (schema := schema_among(stated)) is not None:
        stated["json_schema"] = schema
        stated.pop("response_format", None)
    return stated


def _prompt(
    asked: dict[str, Any], instruction: str | None, model: Target, tokenizer: Tokenizer
) -> Prompt:
    prompt = asked.get("prompt")
    messages = asked.get("messages")
    system = asked.get("system")
    if (prompt is None) == (messages is None):
        raise InputError("give either a prompt or messages")
    if messages is None and not (isinstance(prompt, str) and prompt.strip()):
        raise InputError("the prompt is empty, or is not a string; give it some text")
    if prompt is None and not isinstance(messages, list | tuple):
        raise InputError('messages is not a list; give one of {"role": ..., "content": ...}')
    if not (isinstance(system, str | None) and isinstance(asked.get("raw", False), bool)):
        raise InputError("system must be a string, and raw must be true or false")
    if asked.get("raw") and (messages or system):
        raise InputError("messages and system need the chat template; drop raw")
    prefix = asked.get("prefill_response", "")
    if prompt and instruction:
        prompt = followed_by(prompt, instruction)
    if prompt and (asked.get("raw") or not (tokenizer.has_chat_template or system or prefix)):
        return raw_prompt(model, tokenizer, prompt)
    turns = prompt or _instructed([*map(_plain, messages or ())], instruction)
    options = asked["chat_template_kwargs"]
    return chat_prompt(model, tokenizer, turns, system, prefix=prefix, options=options)


def _plain(turn: Any) -> Any:
    """OpenAI's messages may be a developer's, and may have their text in parts."""
    if not isinstance(turn, Mapping):
        return turn
    turn = {**turn, "role": "system"} if turn.get("role") == "developer" else dict(turn)
    parts = turn.get("content")
    if parts and isinstance(parts, list):
        texts = [part.get("text") if isinstance(part, Mapping) else None for part in parts]
        if all(isinstance(text, str) for text in texts):
            turn["content"] = "\n\n".join(map(str, texts))
    return turn


def _instructed(turns: list[Any], instruction: str | None) -> list[Any]:
    if not (turns and instruction):
        return turns
    last = turns[-1]
    if isinstance(last, str) and len(turns) % 2:
        last = {"role": "user", "content": last}
    is_user_s = isinstance(last, dict) and last.get("role") == "user"
    if is_user_s and isinstance(last.get("content"), str):
        return [*turns[:-1], last | {"content": followed_by(last["content"], instruction)}]
    return [*turns, {"role": "user", "content": instruction}]
