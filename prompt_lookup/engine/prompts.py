"""From a user's text to a prompt's ids. A text far past the context is refused unencoded."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.errors import ContextFullError, reading
from prompt_lookup.target import Target, common_prefix

_ANOTHER_TURN = {"role": "user", "content": "\N{SNOWMAN}"}
_SHORTEST_SHARED = 64  # tokens; a shorter system prompt is not worth a checkpoint


class Prompt(NamedTuple):
    ids: list[int]
    checkpoints: tuple[int, ...] = ()  # as a `Request` takes them


def raw_prompt(model: Target, tokenizer: Tokenizer, text: str) -> Prompt:
    check_length(model, tokenizer, text)
    return Prompt(tokenizer.encode(text))


def chat_prompt(
    model: Target,
    tokenizer: Tokenizer,
    turns: str | Sequence[Any],
    system: str | None = None,
    *,
    tools: Sequence[Mapping[str, Any]] = (),
    prefix: str = "",
    options: Mapping[str, Any] | None = None,
) -> Prompt:
    """The arguments are those of `Tokenizer.encode_chat`."""
    context = model.args.max_position_embeddings
    if not isinstance(turns, str) and len(turns) >= context:
        raise ContextFullError(f"over {len(turns):,}", context)
    check_length(model, tokenizer, _without_old_thoughts(turns), system, tools, prefix, options)
    ids = tokenizer.encode_chat(turns, system, tools=tools, prefix=prefix, options=options)
    if not getattr(model, "needs_checkpoints", False):
        return Prompt(ids)

    def shared_with(other: list[Any]) -> int:
        return common_prefix(
            ids, tokenizer.encode_chat(other, system, tools=tools, options=options)
        )

    # Another conversation with the same system prompt and tools shows where those end.
    roles = [] if isinstance(turns, str) else [*map(_role, turns)]
    opening = next((i for i, role in enumerate(roles) if role != "system"), 0)
    places = [shared_with([*turns[:opening], _ANOTHER_TURN])]
    if "tool" in roles[-1:]:  # the user's next turn may drop all thoughts since their last one
        places.append(shared_with([*turns, {"role": "assistant", "content": "."}, _ANOTHER_TURN]))
    return Prompt(ids, tuple(n for n in places if _SHORTEST_SHARED <= n < len(ids)))


def check_length(model: Target, tokenizer: Tokenizer, *fields: Any) -> None:
    """Each field is a text, or lists and mappings that hold texts."""
    with reading("the text", "give whole characters"):  # JSON can spell half of one
        text = all_text(fields)
        text.encode()
    tokenizer.check_length(text, model.args.max_position_embeddings)


def all_text(fields: Any) -> str:
    return "\n".join(_texts(fields))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from (key for key in value if isinstance(key, str) and len(key) > 20)
        yield from _texts(list(value.values()))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _texts(inner)


def _without_old_thoughts(turns: Any) -> Any:
    """Most chat templates leave out the thoughts before the last message of the user's."""
    if isinstance(turns, str):
        return turns
    users = [i for i, turn in enumerate(turns) if _role(turn) == "user"]
    return [
        {**turn, "reasoning_content": ""} if users and i < users[-1] and _role(turn) else turn
        for i, turn in enumerate(turns)
    ]


def _role(turn: Any) -> Any:
    return turn.get("role") if isinstance(turn, Mapping) else None
