"""Two real processes over MLX's ring on loopback."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import openai
import pytest

from folders import ROOT, edit_weights, random_model, save

MAIN = [ROOT / "main.py", "--distributed", "--no-prior", "--quiet"]


@pytest.fixture
def launch(tmp_path):
    """Start one rank for each list of arguments to Python."""
    with ExitStack() as stack:

        def start(*commands):
            with ExitStack() as ports:
                free = [
                    ports.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in commands
                ]
                hosts = [[f"127.0.0.1:{each.getsockname()[1]}"] for each in free]
            (hostfile := tmp_path / "hosts.json").write_text(json.dumps(hosts))
            pipes, ranks = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE), []
            for rank, command in enumerate(commands):
                env = os.environ | {"MLX_HOSTFILE": str(hostfile), "MLX_RANK": str(rank)}
                line = [sys.executable, *map(str, command)]
                process = subprocess.Popen(line, env=env, cwd=ROOT, text=True, **pipes)
                ranks.append(stack.enter_context(process))
                stack.callback(process.kill)
            return ranks

        yield start


@pytest.fixture
def answers(launch):
    def run(folder, *flags, stdin=""):
        first, second = launch(*[[*MAIN, "--model", folder, "-m", 12, "--json", *flags]] * 2)
        out, err = first.communicate(stdin, timeout=120)
        assert first.returncode == 0 and all(" cut " in line for line in err.splitlines())
        assert second.communicate(timeout=20) == ("", "") and second.returncode == 0
        return [json.loads(line) for line in out.splitlines()]

    return run


@pytest.mark.slow
def test_a_chat_and_a_batch_with_forked_caches_match_one_process(answers, command, mistral):
    opening = "a long opening that all of them share " * 60  # too long for one message
    requests = [json.dumps({"prompt": opening + end, "temp": 1, "seed": 1}) for end in "abc"]
    for flags, lines in ((["--chat"], ["Hi", "Go on"]), (["--batch", "-"], requests)):
        stdin = "\n".join(lines)
        flags += ["--n-draft", 5]
        alone = command(
            "main", "--model", mistral, "-m", 12, "--json", *flags, stdin=stdin.encode()
        )
        expected = [json.loads(line)["tokens"] for line in alone.out.splitlines()]
        assert [reply["tokens"] for reply in answers(mistral, *flags, stdin=stdin)] == expected


@pytest.mark.slow
def test_quantized_weights_are_split_if_their_groups_divide(
    answers, command, launch, mistral, tmp_path
):
    for size in (64, 128):
        source = save(random_model(vocab_size=32768, hidden_size=128), tmp_path / f"whole{size}")
        flags = (
            "--hf-path",
            source,
            "--mlx-path",
            tmp_path / str(size),
            "-q",
            "--q-group-size",
            size,
        )
        assert command("convert", *flags).code == 0
    flags = "--prompt", "Hi", "--dtype", "float32", "-m", 6, "--drafter", "none"
    flags += "--temp", 0.8, "--seed", 1
    alone = command("main", "--model", tmp_path / "64", "--pure-mlx", "--json", *flags)
    assert answers(tmp_path / "64", *flags)[0]["tokens"] == json.loads(alone.out)["tokens"]
    assert "groups" in refusal(launch(*[[*MAIN, "--model", tmp_path / "128", *flags]] * 2))


@pytest.mark.slow
def test_no_rank_ever_holds_the_whole_model(launch, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 12}
    model = random_model(**sizes)
    whole = 4 * sum(weight.numel() for weight in model.model.layers.parameters())
    code = f"""
import mlx.core as mx
from prompt_lookup.runners.ranks.link import Link
from prompt_lookup.runners.ranks.shards import load_share
link = Link(exit)
with link.held():
    share, *_ = load_share(link, {str(save(model, tmp_path / "model"))!r}, None)
    print(mx.get_active_memory(), mx.get_peak_memory(), flush=True)
    __import__("os")._exit(0)"""
    for rank in launch(["-c", code], ["-c", code]):
        held, peak = map(int, rank.communicate(timeout=120)[0].split())
        assert 0.5 * whole < held <= peak < 0.6 * whole


def refusal(ranks):
    """Check that all ranks fail, and return the one line that says why."""
    said = "".join("".join(rank.communicate(timeout=60)) for rank in ranks)
    assert all(rank.returncode == 1 for rank in ranks)
    assert said.startswith("error: ") and said.count("\n") == 1
    return said


@pytest.mark.slow
def test_ranks_that_differ_or_do_not_divide_are_refused(launch, mistral, copy, tmp_path):
    def ranks(*folders, flags=("--prompt", "Hi")):
        return launch(*([*MAIN, "--model", folder, *flags] for folder in folders))

    def change(weights):
        weights["model.layers.1.mlp.down_proj.weight"][3, 3] += 1
        return weights

    edit_weights(copy, change)
    assert "rank 1 has other weights" in refusal(ranks(mistral, copy))
    assert "on rank 1" in refusal(ranks(mistral, tmp_path / "absent"))
    assert "2 key heads do not divide among 3" in refusal(ranks(*[mistral] * 3))
    assert "cannot read" in refusal(ranks(mistral, mistral, flags=("--file", tmp_path / "absent")))


def test_a_rank_alone_is_told_of_mlx_launch():
    done = subprocess.run([sys.executable, *MAIN, "--prompt", "Hi"], capture_output=True, text=True)
    assert done.returncode == 1 and "mlx.launch" in done.stderr and done.stderr.count("\n") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "number, victim, busy",
    [
        (signal.SIGKILL, 0, False),
        (signal.SIGKILL, 1, True),
        (signal.SIGINT, 0, True),
        (signal.SIGINT, 1, False),
    ],
)
@pytest.mark.usefixtures("signals")
def test_when_one_rank_ends_so_does_the_other(launch, mistral, number, victim, busy):
    flags = (
        ["--prompt", "Hi", "-m", 2000, "--temp", 1]
        if busy
        else ["--chat", "--prompt", "Hi", "-m", 2]
    )
    ranks = launch(*[[*MAIN, "--model", mistral, *flags]] * 2)
    assert ranks[0].stdout.read(1) if busy else ranks[0].stdout.readline()
    ranks[victim].send_signal(number)
    assert all(rank.wait(15) for rank in ranks)
    said = "".join(rank.stderr.read() for rank in ranks)
    assert said.count("\n") - said.count("was cut") == 1 and "rank" in said


@pytest.mark.slow
def test_a_rank_that_falls_silent_is_given_up(launch, mistral):
    code = "import main, prompt_lookup.runners.ranks.link as x; x.PATIENCE = 2; main.main()"
    first, second = launch(
        *[["-c", code, *MAIN[1:], "--model", mistral, "--chat", "--prompt", "Hi", "-m", 2]] * 2
    )
    assert first.stdout.readline()
    second.send_signal(signal.SIGSTOP)
    assert first.wait(30) == 1 and "did not answer" in first.stderr.read()


@pytest.mark.slow
def test_the_server_answers_after_a_rest(launch, ask, mistral):
    first, _ = launch(*[[*MAIN, "--model", mistral, "--serve", "--port", 0]] * 2)
    url = re.search(r"http://\S+", first.stderr.readline())[0]
    expected = ask("--prompt", "Hello")["text"]
    with openai.OpenAI(base_url=url, api_key="-") as client:
        asked = {"model": "", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 12}
        assert client.chat.completions.create(**asked).choices[0].message.content == expected


def first_of_two_free_ports():
    while True:
        with socket.create_server(("127.0.0.1", 0)) as first, socket.socket() as second:
            port = first.getsockname()[1]
            with suppress(OSError):
                second.bind(("127.0.0.1", port + 1))
                return port


SECOND_BRANCH = """
from prompt_lookup import Draft, Drafter

class Mine(Drafter):
    def propose(self):
        right = {text}[len(self.tokens)]
        return Draft([right + 1, right], parents=[0, 0])
"""


@pytest.mark.slow
def test_two_ranks_from_mlx_launch_keep_a_tree_s_branch_and_give_the_tokens_of_one(
    ask, mistral, tmp_path
):
    asked = "--prompt", "one two one three one two", "-m", 15
    alone = ask(*asked, "--pure-mlx", "--drafter", "none")
    (path := tmp_path / "mine.py").write_text(
        SECOND_BRANCH.format(text=alone["prompt_ids"] + alone["tokens"])
    )
    port = first_of_two_free_ports()
    launcher = [Path(sys.executable).with_name("mlx.launch"), "-n", 2, "--backend", "ring"]
    flags = "--model", mistral, *asked, "--drafter", f"{path}:Mine", "--json"
    command = [*map(str, [*launcher, "--starting-port", port, "--", *MAIN, *flags])]
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(command, input=b"", env=env, capture_output=True, timeout=120)
    assert done.stdout, done.stderr.decode()
    reply = json.loads(done.stdout)
    assert reply["tokens"] == alone["tokens"] and reply["accepted"] == 7
