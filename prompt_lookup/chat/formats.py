"""How each family of models formats a thought, an answer and a tool call.

The template and the vocabulary say which format a model has. `replies/` reads and enforces what is
described here, and `order.py` hands it back to the template. A call of f with x = "a":

tagged    <tool_call>{"name": "f", "arguments": {"x": "a"}}</tool_call>       Qwen3, SmolLM3
xml       <tool_call><function=f><parameter=x>a</parameter></function></tool_call>   Qwen3.5
glm       <tool_call>f<arg_key>x</arg_key><arg_value>a</arg_value></tool_call>
list      [TOOL_CALLS][{"name": "f", "arguments": {"x": "a"}}]                Mistral, up to v7
id-args   [TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"x": "a"}                     Mistral, v11
args      [TOOL_CALLS]f[ARGS]{"x": "a"}                                       Mistral, from v13
gemma     <|tool_call>call:f{x:<|"|>a<|"|>}<tool_call|>                       Gemma 4
python    <|tool_call_start|>[f(x='a')]<|tool_call_end|>                      LFM
channels  <|channel|>commentary to=functions.f <|constrain|>json<|message|>{"x": "a"}   gpt-oss
"""

import pkgutil
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

from prompt_lookup.chat.messages import as_json

GEMMA_QUOTE = '<|"|>'
# A value that contains one of these opening tags ends only at a closing tag that begins a line.
OWN_ELEMENT = ("<parameter>", "<parameter ")
CHANNEL = "<|channel|>"  # a header runs from here to MESSAGE, and may name a type of content
MESSAGE = "<|message|>"
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


class Brackets(NamedTuple):
    """The markers that open and end a thought."""

    opening: str
    end: str


class Tags(NamedTuple):
    """The markers around each argument, in formats where a call is not JSON and strings are
    unquoted.
    """

    before_key: str
    after_key: str
    before_value: str
    after_value: str
    end: str  # ends the list of arguments
    pads: bool = False  # a line break at either end of a value is optional formatting


@dataclass(frozen=True)
class ChatFormat:
    style: str
    # The format of tool calls.
    openers: tuple[str, ...]  # markers that begin a call; the first is the usual one
    head: str = ""  # a pattern from an opener to the arguments; its group captures the name
    tail: str = ""  # a pattern for what follows the arguments
    closer: str = ""
    is_list: bool = False  # several calls follow one opener, separated by commas
    tags: Tags | None = None
    # mlx-lm's parser, for a format that is not described here.
    parser: Callable[..., Any] | None = None
    # The format of thoughts and answers.
    thoughts: tuple[Brackets, ...] = (
        Brackets("<think>", "</think>"),
        Brackets("[THINK]", "[/THINK]"),
    )
    has_channels: bool = False  # the markers are never text, so a thought may open anywhere
    header: str = ""  # begins each part of a reply; the prompt contains the first
    answer: str = ""  # opens the answer
    silent: tuple[str, ...] = ()  # markers that belong to no part
    # What the format's chat template accepts.
    efforts: tuple[str, ...] = EFFORTS
    one_call_a_turn: bool = False


_IN_JSON = r'\{\s*"name"\s*:\s*"([^"]+)"\s*(?:,\s*"arguments"\s*:\s*(?=\{)|(?=\}))'
_MISTRAL = r"\[TOOL_CALLS\]\s*([^\s\[]+)\s*(?:\[CALL_ID\]\s*\w*)?\[ARGS\]\s*(?=\{)"

TAGGED = ChatFormat(
    "tagged",
    openers=("<tool_call>",),
    head=rf"<tool_call>\s*{_IN_JSON}",
    tail=r"\s*\}\s*</tool_call>",
    closer="</tool_call>",
)
XML = ChatFormat(
    "xml",
    openers=("<tool_call>", "<function="),  # Qwen3-Coder often leaves out the outer tag
    head=r"(?:<tool_call>\s*)?<function=([^>\n]+)>",
    tail=r"\s*</tool_call>",
    closer="</tool_call>",
    tags=Tags("<parameter=", ">", "", "</parameter>", "</function>", pads=True),
)
GLM = ChatFormat(
    "glm",
    openers=("<tool_call>",),
    head=r"<tool_call>\s*([\w.:-]+)\s*(?=<arg_key>|</tool_call>)",
    tags=Tags("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "</tool_call>"),
)
LIST = ChatFormat(
    "list",
    openers=("[TOOL_CALLS]",),
    head=rf"(?:\[TOOL_CALLS\]\s*\[|,)\s*{_IN_JSON}",
    tail=r"\s*\}\s*(?:\]|(?=,))",
    is_list=True,
)
ID_ARGS = ChatFormat("id-args", openers=("[TOOL_CALLS]",), head=_MISTRAL)
ARGS = replace(ID_ARGS, style="args")
GEMMA = ChatFormat(
    "gemma",
    openers=("<|tool_call>",),
    head=r"<\|tool_call>\s*call:([\w.:-]+)(?=\{)",
    tail=r"\s*<tool_call\|>",
    closer="<tool_call|>",
    thoughts=(Brackets("<|channel>thought", "<channel|>"),),
    has_channels=True,
    silent=("<channel|>", "<|tool_response>", "<turn|>"),
)
PYTHON = ChatFormat(
    "python",
    openers=("<|tool_call_start|>",),
    head=r"(?:<\|tool_call_start\|>\s*\[|,)\s*([\w.:-]+)(?=\()",
    tail=r"\s*(?:\]\s*<\|tool_call_end\|>|(?=,))",
    closer="<|tool_call_end|>",
    is_list=True,
)
CHANNELS = ChatFormat(
    "channels",
    openers=(
        "<|channel|>commentary to=functions.",
        "<|channel|>analysis to=functions.",
        "<|start|>assistant to=functions.",
    ),
    head=r"<\|\w+\|>\w+ to=functions\.([\w.:-]+)[^{]{0,60}?<\|message\|>\s*(?=\{)",
    thoughts=(Brackets("<|channel|>analysis<|message|>", "<|end|>"),),
    has_channels=True,
    header="<|start|>assistant",
    answer="<|channel|>final<|message|>",
    silent=("<|start|>assistant", CHANNEL, "<|end|>", "<|call|>"),
    efforts=("low", "medium", "high"),
    one_call_a_turn=True,
)


def own_format(
    template: str, vocabulary: Collection[str], mistral_version: int
) -> ChatFormat | None:
    """Return the format that a model was trained on, if it is one of those above."""
    if mistral_version > 1:
        return LIST if mistral_version < 11 else ID_ARGS if mistral_version < 13 else ARGS
    if "<|channel|>" in template and "<|message|>" in vocabulary:
        return CHANNELS
    if "<|tool_call>" in template and GEMMA_QUOTE in vocabulary:
        return GEMMA
    # Some of LFM's templates list the tools, but never contain the marker of a call.
    if "<|tool_call_start|>" in vocabulary and "tools" in template:
        return PYTHON
    if "<tool_call>" in template:
        return GLM if "<arg_key>" in template else XML if "<function=" in template else TAGGED
    return None


def borrowed_format(template: str) -> ChatFormat | None:
    """Return a format that mlx-lm can parse. Its calls are neither streamed nor constrained."""
    if "tool_calls" not in template or not find_spec("mlx_lm"):
        return None
    parsers = import_module("mlx_lm.tool_parsers")
    for found in pkgutil.iter_modules(parsers.__path__):
        module = import_module(f"{parsers.__name__}.{found.name}")
        opener, closer = (getattr(module, f"tool_call_{x}", "") for x in ("start", "end"))
        if opener and closer and opener in template:
            return ChatFormat(found.name, (opener,), closer=closer, parser=module.parse_tool_call)
    return None


def render_calls(
    format: ChatFormat, functions: Sequence[Mapping[str, Any]], protect: Callable[[str], str] = str
) -> str:
    """Format calls as the model writes them, for a template that omits a message's calls.

    Everything except the markers goes through `protect`.
    """
    if format.style == "python":
        calls = (
            f"{f['name']}({', '.join(f'{k}={v!r}' for k, v in f['arguments'].items())})"
            for f in functions
        )
        return f"{format.openers[0]}[{protect(', '.join(calls))}]{format.closer}"
    dumped = (protect(as_json(function)) for function in functions)
    return "\n".join(f"<tool_call>\n{function}\n</tool_call>" for function in dumped)


def nearest_effort(effort: Any, known: Collection[str]) -> Any:
    """Return the known reasoning effort that is nearest to `effort`.

    A tie goes to the higher one, and a request to think is never mapped to "none".
    """
    ranked = [name for name in EFFORTS if name in known]
    if effort in ranked or effort not in EFFORTS or not ranked:
        return effort
    wanted = EFFORTS.index(effort)
    return min(reversed(ranked), key=lambda x: (x == "none", abs(EFFORTS.index(x) - wanted)))
