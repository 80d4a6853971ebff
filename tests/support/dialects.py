"""A tokenizer and a template in the manner of each family, and a model that follows a script."""

import json
import re
from typing import NamedTuple

from tokenizers import Tokenizer as Library
from tokenizers import decoders, models, pre_tokenizers

from fakes import Scripted
from prompt_lookup import Tokenizer


class Dialect(NamedTuple):
    controls: str
    template: str
    thought: str  # how the model writes {}, from where the prompt ends up to its answer or call
    call: object  # from a name and its arguments to text
    answer: str = "{}"
    words: str = ""  # markers that are single tokens, but not control tokens


def turns(assistant, ending="", tools="Call <tool_call> {{ tools | tojson }}"):
    return (
        "{% if tools %}" + tools + "{% endif %}{% for m in messages %}<s>{{ m.role }}\n"
        "{% if m.role == 'assistant' %}" + assistant + "{% else %}{{ m.content }}{% endif %}<e>"
        "{% endfor %}{{ '<s>assistant\n' }}" + ending
    )


def each_call(spelling):
    return "{{ m.content }}{% for c in m.tool_calls | map(attribute='function') %}" + spelling + END


def each_pair(spelling):
    return "{% for k, v in c.arguments | items %}" + spelling + END


def bare(value):
    return value if isinstance(value, str) else json.dumps(value)


def in_gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{k}:{in_gemma(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(in_gemma, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def in_json(name, arguments):
    return json.dumps({"name": name, "arguments": arguments})


def tagged(name, arguments):
    return f"<tool_call>\n{in_json(name, arguments)}\n</tool_call>"


def xml(name, arguments):
    pairs = "".join(f"<parameter={k}>\n{bare(v)}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{pairs}</function>\n</tool_call>"


def glm(name, arguments):
    pairs = (
        f"<arg_key>{k}</arg_key><arg_value>{bare(v)}</arg_value>" for k, v in arguments.items()
    )
    return f"<tool_call>{name}{''.join(pairs)}</tool_call>"


def python(name, arguments):
    pairs = ", ".join(f"{k}={v!r}" for k, v in arguments.items())
    return f"<|tool_call_start|>[{name}({pairs})]<|tool_call_end|>"


END = "{% endfor %}"
VALUE = "{{ v if v is string else v | tojson }}"
THINK = "<think> </think> <tool_call> </tool_call>"
THOUGHT = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
OPENS = "<think>{{ '\n' if enable_thinking is not false else '\n\n</think>\n\n' }}"
DIALECTS = {
    "qwen-json": Dialect(
        "",
        turns(THOUGHT + each_call("<tool_call>\n{{ c | tojson }}\n</tool_call>")),
        "<think>\n{}\n</think>\n\n",
        tagged,
        words=THINK,
    ),
    "smollm3": Dialect(
        "", turns("{{ m.content }}"), "<think>\n{}\n</think>\n", tagged, words=THINK
    ),
    "qwen-xml": Dialect(
        "",
        "{% if 'system' in messages[1:] | map(attribute='role') %}{{ raise_exception('late') }}"
        "{% elif reasoning_effort | default('low') not in ['low', 'medium', 'xhigh'] %}"
        "{{ raise_exception('effort') }}{% endif %}{{ reasoning_effort }}"
        + turns(
            THOUGHT
            + each_call(
                "<tool_call>\n<function={{ c.name }}>\n"
                + each_pair("<parameter={{ k }}>\n" + VALUE + "\n</parameter>\n")
                + "</function>\n</tool_call>"
            ),
            OPENS,
        ),
        "{}\n</think>\n\n",
        xml,
        words=THINK,
    ),
    "glm": Dialect(
        "",
        turns(
            "<think>{{ m.reasoning_content }}</think>"
            + each_call(
                "<tool_call>{{ c.name }}"
                + each_pair("<arg_key>{{ k }}</arg_key><arg_value>" + VALUE + "</arg_value>")
                + "</tool_call>"
            ),
            "<think>",
        ),
        "{}</think>",
        glm,
        words=THINK + " <arg_key> </arg_key> <arg_value> </arg_value>",
    ),
    "lfm": Dialect(
        "<|tool_call_start|> <|tool_call_end|>",
        turns("<think>{{ m.thinking }}</think>{{ m.content }}", tools="{{ tools | tojson }}"),
        "<think>{}</think>",
        python,
        words="<think> </think>",
    ),
    "gemma4": Dialect(
        '<|channel> <channel|> <|tool_call> <tool_call|> <|"|>',
        turns(
            "<|channel>thought\n{{ m.reasoning_content }}\n<channel|>"
            + each_call(
                "<|tool_call>call:{{ c.name }}{{ '{' }}"
                + each_pair('{{ k }}:<|"|>{{ v }}<|"|>')
                + "}<tool_call|>"
            ),
            tools="{{ tools | tojson }}",
        ),
        "<|channel>thought\n{}\n<channel|>",
        lambda name, arguments: f"<|tool_call>call:{name}{in_gemma(arguments)}<tool_call|>",
    ),
    "gpt-oss": Dialect(
        "<|start|> <|channel|> <|message|> <|end|> <|constrain|>",
        "{{ tools | tojson if tools }}{% for m in messages %}<|start|>{{ m.role }}"
        "{{ raise_exception('channels') if '<|channel|>final<|message|>' in m.content }}"
        "{% if m.tool_calls %}{{ raise_exception('both') if m.content }}"
        "{% set c = m.tool_calls[0].function %}"
        "<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
        "<|start|>assistant<|channel|>commentary to=functions.{{ c.name }} <|constrain|>json"
        "<|message|>{{ c.arguments | tojson }}<e>{% else %}"
        "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>"
        "{% endif %}{% endfor %}<|start|>assistant",
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        lambda name, arguments: (
            f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>"
            + json.dumps(arguments)
        ),
        "<|channel|>final<|message|>{}",
    ),
    "mistral": Dialect(
        "<unk> [INST] [TOOL_CALLS] [ARGS] [THINK] [/THINK]",
        turns(
            each_call("[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}"), tools="Tools."
        ),
        "[THINK]{}[/THINK]",
        lambda name, arguments: f"[TOOL_CALLS]{name}[ARGS]{json.dumps(arguments)}",
    ),
}
BORROWED = Dialect(  # mlx-lm has a parser for it
    "",
    turns(each_call("<minimax:tool_call>{{ c | tojson }}"), tools="{{ tools | tojson }}"),
    "",
    lambda name, arguments: (
        f'<minimax:tool_call><invoke name="{name}">'
        + "".join(f'<parameter name="{k}">{v}</parameter>' for k, v in arguments.items())
        + "</invoke></minimax:tool_call>"
    ),
)


def tokenizer_for(dialect, folder):
    controls = ["<s>", "<e>", *dialect.controls.split()]
    tokens = [*controls, *dialect.words.split(), *sorted(pre_tokenizers.ByteLevel.alphabet())]
    library = Library(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    library.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    library.decoder = decoders.ByteLevel()
    library.add_special_tokens(controls)
    library.add_tokens(dialect.words.split())
    folder.mkdir(exist_ok=True)
    library.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "<e>", "chat_template": dialect.template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return Tokenizer(folder)


class Actor(Scripted):
    """Says its `line` after any prompt, and keeps the text of that as `prompt`."""

    prefill_step = 10**6

    def __init__(self, tokenizer, line=""):
        super().__init__(self._next, [tokenizer.eos_id], len(tokenizer.vocabulary))
        self.tokenizer, self.line, self.prompt, self.start = tokenizer, line, "", 0

    def __call__(self, tokens, cache, positions=None, mask=None, last_only=False):
        if last_only:
            self.start = cache.offset + len(tokens)
            self.ids = []
            for part in re.split(r"(<[^<>]+>|\[/?[A-Z_]+\])", self.line):
                known = self.tokenizer.vocabulary.get(part)
                self.ids += self.tokenizer.encode(part, bos=False) if known is None else [known]
        return super().__call__(tokens, cache, positions, mask, last_only)

    def _next(self, seen):
        if (n := len(seen) - self.start) == 0:
            self.prompt = b"".join(map(self.tokenizer.spelling, seen)).decode()
        return self.ids[n] if 0 <= n < len(self.ids) else self.tokenizer.eos_id
