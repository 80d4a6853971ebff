"""Measure the server on loopback: python -m benchmarks.serving {stream,edits,load} [--model MODEL]

stream  a streamed reply's speed over the command line's
edits   a conversation of three edits, beside llama-cpp-python's server (a SmolLM2 model only)
load    500 mixed requests from eight clients, a tenth of them dropped midway (Linux only)
"""

import json
import random
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import openai

from benchmarks.gguf_file import write_gguf
from benchmarks.workload import read_workload
from prompt_lookup.cli.command import Parser, run_command
from prompt_lookup.cli.tables import print_table, spread
from prompt_lookup.errors import InputError
from prompt_lookup.loading.hub import locate
from prompt_lookup.machine import threads

_ROOT = Path(__file__).parent.parent
_MAIN = [sys.executable, str(_ROOT / "main.py"), "--quiet", "--model"]
_EDITS = ["the class renamed to Warehouse", "running_low renamed to low_stock", "a threshold of 10"]


@contextmanager
def _server(*command: str) -> Iterator[tuple[openai.OpenAI, int]]:
    """A client, and the server's process id."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-", max_retries=0)
    silent: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        [*command, "--host", "127.0.0.1", "--port", str(port)], **silent
    ) as child:
        try:
            while child.poll() is None:
                with suppress(openai.APIConnectionError):
                    client.models.list()
                    break
                time.sleep(0.2)
            else:
                raise InputError(f"the server did not start; see why with: {' '.join(command)}")
            yield client, child.pid
        finally:
            child.kill()


def _create(client: openai.OpenAI, turns: list[str], **options: Any) -> Any:
    said: Any = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(turns)]
    return client.chat.completions.create(model="any", messages=said, temperature=0, **options)


def _stream(folder: str) -> None:
    """Both have a fixed draft size, so that they make the same passes."""
    flags, ours, theirs = ["--n-draft", "4", "-m", "128"], [], []
    with _server(*_MAIN, folder, "--serve", *flags) as (client, _):
        for _, prompt in read_workload(None, None):
            command = [*_MAIN, folder, *flags, "--json", "--prompt", prompt]
            theirs.append(json.loads(subprocess.check_output(command))["decode_seconds"])
            arrivals = [time.perf_counter() for _ in _create(client, [prompt], stream=True)]
            ours.append(arrivals[-1] - arrivals[1])  # the first chunk has only the role
    each = spread([theirs / ours for theirs, ours in zip(theirs, ours, strict=True)])
    print(f"Streamed over the command line: {sum(theirs) / sum(ours):.2f} in all; by prompt {each}")


def _edits(folder: str) -> None:
    code = (_ROOT / "examples" / "inventory.py").read_text("utf-8")
    with ExitStack() as stack:
        path = Path(stack.enter_context(TemporaryDirectory()), "model.gguf")
        write_gguf(Path(folder), None, path, with_tokenizer=True)
        peer = [sys.executable, "-m", "llama_cpp.server", "--model", str(path), "--n_ctx", "4096"]
        peer += ["--n_threads", str(threads())]
        lookup = [*peer, "--draft_model", "prompt-lookup-decoding", "--draft_model_num_pred_tokens"]
        commands = {"ours": [*_MAIN, folder, "--serve"]}
        commands["llama-cpp-python, plain"] = [*peer, "--logits_all", "false"]
        commands |= {f"llama-cpp-python, lookup of {n}": [*lookup, str(n)] for n in (4, 10)}
        clients = {name: stack.enter_context(_server(*c))[0] for name, c in commands.items()}
        runs: dict[str, list[tuple[float, int]]] = {name: [] for name in clients}
        for round_ in range(3):
            for name, client in random.Random(round_).sample(list(clients.items()), len(clients)):
                turns: list[str] = []
                began, tokens = time.perf_counter(), 0
                for edit in _EDITS:  # each round's text is new, so no cache has it
                    opening = "" if turns else f"# Version {round_}\n{code}\n"
                    turns.append(
                        f"{opening}Rewrite the code with {edit}. Reply with the code only."
                    )
                    reply = _create(client, turns, max_tokens=300, extra_body={"repeat_penalty": 1})
                    turns.append(reply.choices[0].message.content)
                    tokens += reply.usage.completion_tokens
                runs[name].append((time.perf_counter() - began, tokens))
    table = [["", "seconds", "tokens written", "our speed over its"]]
    for name, each in runs.items():
        seconds, counts = zip(*each, strict=True)
        over = [(n / s) / (m / t) for (s, n), (t, m) in zip(runs["ours"], each, strict=True)]
        table.append([name, spread(seconds, 1), spread(counts, 0), spread(over)])
    print_table(table)


def _load(folder: str) -> None:
    rng, prompts = random.Random(0), [text for _, text in read_workload(None, None)]
    schema = {"schema": {"type": "array", "items": {"type": "string"}}}
    kinds: list[dict[str, Any]] = [
        {},
        {"stop": "."},
        {"prediction": {"type": "content", "content": prompts[0]}},
        {"response_format": {"type": "json_schema", "json_schema": schema}},
    ]
    conversations = [[text] for text in prompts] + [[text, "Done.", "Why?"] for text in prompts]
    requests = [(rng.randrange(len(conversations)), rng.randrange(len(kinds))) for _ in range(500)]

    def ask(client: openai.OpenAI, request: tuple[int, int], number: int = 1) -> str | None:
        turns, options = conversations[request[0]], kinds[request[1]] | {"max_tokens": 16}
        if number % 2:
            return _create(client, turns, **options).choices[0].message.content
        with _create(client, turns, **options, stream=True) as stream:
            if number % 10:
                return "".join(chunk.choices[0].delta.content or "" for chunk in stream)
            next(stream), next(stream)
            return None

    with _server(*_MAIN, folder, "--serve", "--drafter", "none") as (client, _):
        plain = {request: ask(client, request) for request in sorted(set(requests))}
    with _server(*_MAIN, folder, "--serve") as (client, pid), ThreadPoolExecutor(8) as pool:
        same = []
        for i, text in enumerate(pool.map(ask, [client] * 500, requests, range(500))):
            same += [] if text is None else [text == plain[requests[i]]]
            if i % 50 == 49:
                size = re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]
                print(f"After {i + 1} requests: {int(size) * 1024 / 1e9:.2f} GB", flush=True)
    print(f"{sum(same)} of {len(same)} finished replies equal their plain decoding.")


def _measure() -> None:
    parser, jobs = Parser(description=__doc__), {"stream": _stream, "edits": _edits, "load": _load}
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--model")
    args = parser.parse_args()
    jobs[args.job](str(locate(args.model)))


if __name__ == "__main__":
    run_command(_measure)
