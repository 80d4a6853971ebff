"""Start a server on loopback for a benchmark, and talk to it."""

import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import openai

from prompt_lookup.core.errors import InputError

MAIN = [sys.executable, str(Path(__file__).parent.parent / "main.py"), "--quiet", "--model"]


@contextmanager
def running(*command: str, log: Any = subprocess.DEVNULL) -> Iterator[tuple[openai.OpenAI, int]]:
    """Start a server, and yield a client and the server's process id."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-", max_retries=0)
    silent: Any = {"stdout": subprocess.DEVNULL, "stderr": log}
    with subprocess.Popen(
        [*command, "--host", "127.0.0.1", "--port", str(port)], **silent
    ) as child:
        try:
            while child.poll() is None:
                with suppress(openai.APIConnectionError, openai.InternalServerError):
                    client.models.list()
                    break
                time.sleep(0.2)
            else:
                raise InputError(f"the server did not start; see why with: {' '.join(command)}")
            yield client, child.pid
        finally:
            child.kill()


def ask(client: openai.OpenAI, turns: list[str], **options: Any) -> Any:
    """Return the greedy reply to these turns, of which the first is the user's."""
    said: Any = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(turns)]
    return client.chat.completions.create(model="any", messages=said, temperature=0, **options)
