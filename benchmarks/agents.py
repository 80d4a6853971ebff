"""Run a small agent on each official SDK, against our server: python bench.py agents --model M

Each task needs two calls or more, on files that exist only in memory. A model wrote the tasks. The
agent requires a call in every turn, and ends by calling the tool `finish`, as in smolagents. With
--free, the model may answer in words. Each run gets a new server, so that it cannot copy from
another run's replies.
"""

import json
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from tempfile import TemporaryFile
from typing import Any

import anthropic
import openai

from benchmarks.servers import MAIN, running
from prompt_lookup.cli.command import Parser
from prompt_lookup.cli.stderr import note
from prompt_lookup.cli.tables import print_table

_MOST_TURNS = 5
_MOST_TOKENS = 1500
_SYSTEM = (
    "You are a file agent. You act only by calling tools; describing a change does not make it. "
    "Paths are relative, as the user gives them. To change a file, call read_file, and then call "
    "write_file with the whole new text. Keep calling tools until the task is done, and only then "
    "call finish."
)
_FILES = {
    "config.ini": "[server]\nhost = localhost\nport = 8080\n",
    "todo.txt": "buy milk\ncall the bank\n",
    "greet.py": 'def greet(name):\n    return "Helo, " + name\n',
    "version.txt": "1.4.2\n",
    "pointer.txt": "The code word is in vault.txt\n",
    "vault.txt": "The code word is marigold\n",
    "apples.txt": "17\n",
    "pears.txt": "25\n",
    "package.json": '{"name": "demo", "private": false}\n',
}
# Each task is a request, the file that must change (none if the answer is judged), and the strings
# that the result must contain.
_TASKS = [
    ("Change the port in config.ini to 9090.", "config.ini", ["localhost", "port = 9090"]),
    ("Add the line 'water plants' to todo.txt.", "todo.txt", ["milk", "bank", "water plants"]),
    ("Fix the spelling mistake in greet.py.", "greet.py", ["def greet(name)", '"Hello, "']),
    ("Raise the last number in version.txt by one.", "version.txt", ["1.4.3"]),
    ("Copy todo.txt to backup.txt.", "backup.txt", ["buy milk\ncall the bank"]),
    ("Read pointer.txt, follow it, and tell me the code word.", None, ["marigold"]),
    ("What is the sum of the numbers in apples.txt and pears.txt?", None, ["42"]),
    ("Set private to true in package.json.", "package.json", ['"demo"', '"private": true']),
    ("Rename the function in greet.py to welcome.", "greet.py", ["def welcome(name)", "+ name"]),
    ("Write the host from config.ini into host.txt.", "host.txt", ["localhost"]),
]


def _tool(name: str, description: str, *parameters: str) -> dict[str, Any]:
    properties = {parameter: {"type": "string"} for parameter in parameters}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    return {"name": name, "description": description, "parameters": schema}


_TOOLS = [
    _tool("read_file", "Return the text of a file.", "path"),
    _tool("write_file", "Replace the whole text of a file, or create it.", "path", "content"),
    _tool("finish", "Give the user your answer, once the task is done.", "answer"),
]


@dataclass
class _Job:
    """One task's files, and what the agent has said and used."""

    thinks: bool
    is_free: bool
    files: dict[str, str] = field(default_factory=_FILES.copy)
    log: list[str] = field(default_factory=list)
    usage: list[tuple[int, int, int]] = field(default_factory=list)  # prompt, reused, reply

    def call(self, name: str, arguments: dict[str, str]) -> str:
        self.log.append(f"{name}({json.dumps(arguments)})")
        if name == "write_file":
            self.files[arguments["path"]] = arguments["content"]
            return "The file is written."
        return self.files.get(arguments["path"], "There is no such file.")


def _on_openai(client: openai.OpenAI, job: _Job, task: str) -> str:
    messages: Any = [{"role": "system", "content": _SYSTEM}, {"role": "user", "content": task}]
    asked: Any = {"tools": [{"type": "function", "function": tool} for tool in _TOOLS]}
    asked |= {"model": "local", "max_tokens": _MOST_TOKENS, "parallel_tool_calls": False}
    asked["tool_choice"] = "auto" if job.is_free else "required"
    asked |= {} if job.thinks else {"reasoning_effort": "none"}
    for _ in range(_MOST_TURNS):
        reply = client.chat.completions.create(messages=messages, **asked)
        used = reply.usage
        said = reply.choices[0].message
        reused = used.prompt_tokens_details.cached_tokens
        job.usage.append((used.prompt_tokens, reused, used.completion_tokens))
        if not said.tool_calls:
            return said.content or ""
        messages.append(said.to_dict())
        for call in said.tool_calls:
            arguments = json.loads(call.function.arguments)
            if call.function.name == "finish":
                return arguments["answer"]
            result = job.call(call.function.name, arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return ""


def _on_anthropic(client: openai.OpenAI, job: _Job, task: str) -> str:
    theirs = anthropic.Anthropic(base_url=str(client.base_url).removesuffix("v1/"), api_key="-")
    messages: Any = [{"role": "user", "content": task}]
    tools = [
        {"name": x["name"], "description": x["description"], "input_schema": x["parameters"]}
        for x in _TOOLS
    ]
    asked: Any = {"model": "local", "max_tokens": _MOST_TOKENS, "system": _SYSTEM, "tools": tools}
    asked["tool_choice"] = {
        "type": "auto" if job.is_free else "any",
        "disable_parallel_tool_use": True,
    }
    asked["thinking"] = {"type": "adaptive" if job.thinks else "disabled"}
    for _ in range(_MOST_TURNS):
        reply = theirs.messages.create(messages=messages, **asked)
        used = reply.usage
        reused = reply.usage.cache_read_input_tokens
        job.usage.append((used.input_tokens + reused, reused, used.output_tokens))
        if reply.stop_reason != "tool_use":
            return "".join(block.text for block in reply.content if block.type == "text")
        if (last := reply.content[-1]).type == "tool_use" and last.name == "finish":
            return last.input["answer"]
        results = [
            {"type": "tool_result", "tool_use_id": x.id, "content": job.call(x.name, x.input)}
            for x in reply.content
            if x.type == "tool_use"
        ]
        messages.append({"role": "assistant", "content": reply.content})
        messages.append({"role": "user", "content": results})
    return ""


_AGENTS: dict[str, Callable[..., str]] = {"openai": _on_openai, "anthropic": _on_anthropic}


def _run(args: Any, sdk: str, thinks: bool) -> list[str]:
    def attempt(job: _Job, case: tuple[str, str | None, list[str]]) -> bool:
        task, path, wanted = case
        answer = _AGENTS[sdk](client.with_options(timeout=3600), job, task)
        result = job.files.get(path, "") if path else answer
        is_done = bool(answer) and len(job.log) > 1 and all(x in result for x in wanted)
        is_done &= path != "host.txt" or "8080" not in result
        note(f"{'done' if is_done else 'FAILED'}: {task} {' '.join(job.log)} {answer[:200]!r}")
        return is_done

    jobs = [_Job(thinks, args.free) for _ in _TASKS]
    command = [*(word for word in MAIN if word != "--quiet"), args.model, "--serve"]
    command += ["--parallel", str(args.clients), "--cache-memory", "6"]
    with TemporaryFile("a+") as log, running(*command, log=log) as (client, _):
        with ThreadPoolExecutor(args.clients) as pool:
            finished = sum(pool.map(attempt, jobs, _TASKS))
        client.models.list()  # once this returns, the last reply is in the log
        log.seek(0)
        passes = sum(map(int, re.findall(r"written in (\d+) passes", log.read().replace(",", ""))))
    later = [turn for job in jobs for turn in job.usage[1:]]
    reused = sum(turn[1] for turn in later) / max(sum(turn[0] for turn in later), 1)
    written = sum(turn[2] for job in jobs for turn in job.usage)
    figures = (
        f"{finished} of {len(jobs)}",
        f"{written:,}",
        f"{written / passes:.2f}",
        f"{reused:.0%}",
    )
    return [sdk, "on" if thinks else "off", *figures]


def main(parser: Parser, arguments: list[str]) -> None:
    parser.add_argument("--model", required=True, help="one that was trained to call tools")
    parser.add_argument("--sdks", nargs="+", choices=_AGENTS, default=list(_AGENTS))
    parser.add_argument("--thinking", nargs="+", choices=["off", "on"], default=["off", "on"])
    parser.add_argument("--free", action="store_true", help="do not require a call in each turn")
    parser.add_argument("--clients", type=int, default=1, help="tasks that run at once")
    args = parser.parse_args(arguments)
    head = ["SDK", "thinking", "finished", "tokens", "tokens per pass", "later prompts reused"]
    rows = [_run(args, sdk, mode == "on") for mode in args.thinking for sdk in args.sdks]
    print_table([head, *rows])
