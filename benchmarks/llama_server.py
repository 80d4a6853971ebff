"""llama.cpp's own server as a peer, with each of its n-gram drafting methods.

It must be on the path as `llama-server`.
"""

import json
import shutil
from argparse import Namespace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.gguf_file import write_gguf
from prompt_lookup.core.errors import InputError
from prompt_lookup.measuring.timing import Contender, Run
from prompt_lookup.system.machine import has_gpu, threads

# Its defaults wait for long matches. Each kind is also tried with settings that guess more often.
SETTINGS = {
    "plain": "",
    "ngram-cache": "--spec-type ngram-cache",
    "ngram-simple": "--spec-type ngram-simple",
    "ngram-simple 3, 7": "--spec-type ngram-simple --spec-ngram-simple-size-n 3 "
    "--spec-ngram-simple-size-m 7",
    "ngram-mod": "--spec-type ngram-mod",
    "ngram-mod 4, 7": "--spec-type ngram-mod --spec-ngram-mod-n-match 4 --spec-ngram-mod-n-min 1 "
    "--spec-ngram-mod-n-max 7",
}


def find() -> str:
    if not (program := shutil.which("llama-server")):
        raise InputError("llama-server is not on the path; install llama.cpp")
    if not find_spec("gguf"):
        raise InputError("the weights cannot be written for llama.cpp; run: pip install gguf")
    return program


def complete(
    program: str, gguf: Path, flags: str, prompt: list[int], limit: int, options: dict[str, Any]
) -> Run:
    """Time a greedy reply. Each gets a new server, so that none can copy from an earlier one."""
    from benchmarks.servers import running

    command = [program, "--model", str(gguf), "--parallel", "1"]
    command += ["--ctx-size", str(len(prompt) + limit + 256), *flags.split()]
    command += [] if has_gpu() else ["--threads", str(threads())]
    asked = {"prompt": prompt, "n_predict": limit, "temperature": 0, "return_tokens": True}
    with running(*command) as (client, _):
        url = str(client.base_url).removesuffix("v1/") + "completion"
        reply: Any = json.loads(client.post(url, body=asked | options, cast_to=str))
    timings = reply["timings"]
    return Run(reply["tokens"], timings["prompt_ms"] / 1000, timings["predicted_ms"] / 1000)


def llama_server(folder: Path, args: Namespace) -> dict[str, Contender]:
    program = find()
    temporary = TemporaryDirectory()
    write_gguf(folder, args.dtype, Path(temporary.name, "model.gguf"), with_tokenizer=True)

    def run(flags: str, prompt: list[int], limit: int) -> Run:
        return complete(program, Path(temporary.name, "model.gguf"), flags, prompt, limit, {})

    return {name: partial(run, flags) for name, flags in SETTINGS.items()}
