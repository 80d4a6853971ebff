"""Measure the server on loopback: python -m benchmarks.serving JOB [--model MODEL]

stream  a streamed reply's speed over the command line's
edits   a conversation of three edits, beside llama-cpp-python's server (a SmolLM2 model only)
wait    how soon a short request gets its first token during a long reply
load    500 mixed requests from eight clients, a tenth of them dropped midway (Linux only)
"""

import json
import random
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import openai

from benchmarks.gguf_file import write_gguf
from benchmarks.servers import MAIN, ask, running
from benchmarks.workload import read_workload
from prompt_lookup.cli.command import Parser, run_command
from prompt_lookup.cli.tables import print_table, spread
from prompt_lookup.loading.hub import locate
from prompt_lookup.system.machine import threads

_ROOT = Path(__file__).parent.parent
_EDITS = ["the class renamed to Warehouse", "running_low renamed to low_stock", "a threshold of 10"]


def _stream(folder: str) -> None:
    """Both have a fixed draft size, so that they make the same passes."""
    flags, ours, theirs = ["--n-draft", "4", "-m", "128"], [], []
    for _, prompt in read_workload(None, None):
        command = [*MAIN, folder, *flags, "--json", "--prompt", prompt]
        theirs.append(json.loads(subprocess.check_output(command))["decode_seconds"])
        with running(*MAIN, folder, "--serve", *flags) as (client, _):  # it has no memory yet
            arrivals = [time.perf_counter() for _ in ask(client, [prompt], stream=True)]
            ours.append(arrivals[-1] - arrivals[1])  # the first chunk has only the role
    each = spread([theirs / ours for theirs, ours in zip(theirs, ours, strict=True)])
    print(f"Streamed over the command line: {sum(theirs) / sum(ours):.2f} in all; by prompt {each}")


def _three_edits(client: openai.OpenAI) -> tuple[float, int]:
    """The seconds that they take, and the tokens written."""
    code = (_ROOT / "examples" / "inventory.py").read_text("utf-8")
    turns: list[str] = []
    ask(client, ["Hi"], max_tokens=4)  # warm up
    began, tokens = time.perf_counter(), 0
    for edit in _EDITS:
        opening = "" if turns else f"{code}\n"
        turns.append(f"{opening}Rewrite the code with {edit}. Reply with the code only.")
        reply = ask(client, turns, max_tokens=300, extra_body={"repeat_penalty": 1})
        turns.append(reply.choices[0].message.content)
        tokens += reply.usage.completion_tokens
    return time.perf_counter() - began, tokens


def _edits(folder: str) -> None:
    """Each round has new servers, so that none remembers the last round's replies."""
    with TemporaryDirectory() as temporary:
        path = Path(temporary, "model.gguf")
        write_gguf(Path(folder), None, path, with_tokenizer=True)
        peer = [sys.executable, "-m", "llama_cpp.server", "--model", str(path), "--n_ctx", "4096"]
        peer += ["--n_threads", str(threads())]
        lookup = [*peer, "--draft_model", "prompt-lookup-decoding", "--draft_model_num_pred_tokens"]
        commands = {"ours": [*MAIN, folder, "--serve"]}
        commands["llama-cpp-python, plain"] = [*peer, "--logits_all", "false"]
        commands |= {f"llama-cpp-python, lookup of {n}": [*lookup, str(n)] for n in (4, 10)}
        runs: dict[str, list[tuple[float, int]]] = {name: [] for name in commands}
        for round_ in range(3):
            for name in random.Random(round_).sample(list(commands), len(commands)):
                with running(*commands[name]) as (client, _):
                    runs[name].append(_three_edits(client))
    table = [["", "seconds", "tokens written", "our speed over its"]]
    for name, each in runs.items():
        seconds, counts = zip(*each, strict=True)
        over = [(n / s) / (m / t) for (s, n), (t, m) in zip(runs["ours"], each, strict=True)]
        table.append([name, spread(seconds, 1), spread(counts, 0), spread(over)])
    print_table(table)


def _wait(folder: str) -> None:
    story, seconds = ["Write a very long story about a lighthouse."], []
    with running(*MAIN, folder, "--serve") as (client, _):
        for country in ("France", "Peru", "Kenya", "Japan", "Canada"):
            with ask(client, story, max_tokens=1000, stream=True) as long_reply:
                next(long_reply), next(long_reply)
                began = time.perf_counter()
                with ask(client, [f"What is the capital of {country}?"], stream=True) as short:
                    next(chunk for chunk in short if chunk.choices[0].delta.content)
                    seconds.append(time.perf_counter() - began)
    print(f"Seconds to the first token: {spread(seconds)}")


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

    def send(client: openai.OpenAI, request: tuple[int, int], number: int = 1) -> str | None:
        turns, options = conversations[request[0]], kinds[request[1]] | {"max_tokens": 16}
        if number % 2:
            return ask(client, turns, **options).choices[0].message.content
        with ask(client, turns, **options, stream=True) as stream:
            if number % 10:
                return "".join(chunk.choices[0].delta.content or "" for chunk in stream)
            next(stream), next(stream)
            return None

    with running(*MAIN, folder, "--serve", "--drafter", "none") as (client, _):
        plain = {request: send(client, request) for request in sorted(set(requests))}
    with running(*MAIN, folder, "--serve") as (client, pid), ThreadPoolExecutor(8) as pool:
        same = []
        for i, text in enumerate(pool.map(send, [client] * 500, requests, range(500))):
            same += [] if text is None else [text == plain[requests[i]]]
            if i % 50 == 49:
                size = re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]
                print(f"After {i + 1} requests: {int(size) * 1024 / 1e9:.2f} GB", flush=True)
    print(f"{sum(same)} of {len(same)} finished replies equal their plain decoding.")


def _measure() -> None:
    parser = Parser(description=__doc__)
    jobs = {"stream": _stream, "edits": _edits, "wait": _wait, "load": _load}
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--model")
    args = parser.parse_args()
    jobs[args.job](str(locate(args.model)))


if __name__ == "__main__":
    run_command(_measure)
