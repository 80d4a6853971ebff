"""main.py as a process: its streams, its signals, and a chat under a pseudo-terminal."""

import json
import shlex
import signal
import subprocess
import sys

import pexpect
import pytest

from folders import ROOT, edit_json, random_model, save

pytestmark = pytest.mark.usefixtures("signals")
MAIN = [sys.executable, str(ROOT / "main.py")]
PIPES = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


@pytest.fixture(scope="module")
def endless(tmp_path_factory, mistral):
    """Flags for a reply that goes on until it is stopped."""
    folder = save(random_model(vocab_size=32768), tmp_path_factory.mktemp("endless"))
    edit_json(folder / "config.json", max_position_embeddings=10**6)
    return ["--model", str(folder), "-m", "100000", "--temp", "1", "--top-k", "9", "--seed", "0"]


@pytest.mark.slow
@pytest.mark.parametrize("code", [130, 141])
def test_ctrl_c_and_a_closed_pipe_end_quietly(endless, code):
    with subprocess.Popen([*MAIN, *endless, "--prompt", "Hi"], **PIPES) as process:
        process.stdout.read(20)
        if code == 130:
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
        assert (process.wait(60), process.stderr.read()) == (code, b"")


@pytest.mark.slow
def test_ctrl_c_keeps_the_partial_reply_under_json(endless, tokenizer):
    command = [*MAIN, *endless, "--prompt", "Hi", "--json", "--explain"]
    with subprocess.Popen(command, **PIPES) as process:
        next(line for line in process.stderr if line.startswith(b"pass 5:"))
        process.send_signal(signal.SIGINT)
        reply = json.loads(process.communicate()[0])
    assert (process.returncode, reply["finish_reason"]) == (130, "interrupted")
    assert len(reply["tokens"]) > 5 and reply["text"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "line, code, lines_out, error",
    [
        ("MAIN --prompt a >&-", 1, 0, "stdout is closed"),
        ("MAIN --prompt - <&-", 1, 0, "stdin is closed"),
        ("MAIN --chat <&-", 1, 0, "stdin is closed"),
        ("MAIN --prompt a --json <&- 2>&-", 0, 1, None),
        ("MAIN --prompt a --json 2>/dev/full", 0, 1, None),
        ("MAIN --prompt a >/dev/full", 1, 0, "No space"),
        ("MAIN --prompt a -m 900 --explain 2>&1 | head -1", 141, 1, None),
    ],
)
def test_closed_and_full_streams(mistral, line, code, lines_out, error):
    if "/dev/full" in line and sys.platform != "linux":
        pytest.skip("only Linux has /dev/full")
    line = line.replace("MAIN", shlex.join([*MAIN, "--model", str(mistral), "-m", "3"]))
    done = subprocess.run(["bash", "-o", "pipefail", "-c", line], text=True, **PIPES)
    assert (done.returncode, len(done.stdout.splitlines())) == (code, lines_out)
    assert [error in said for said in done.stderr.splitlines()] == [True] * bool(error)


@pytest.mark.slow
def test_unread_stdin_gets_a_note_and_stays_unread(mistral):
    main = shlex.join([*MAIN, "--model", str(mistral), "-m", "1", "--prompt", "a"])
    done = subprocess.run(f"echo notes | ({main} >&2; cat)", shell=True, text=True, **PIPES)
    assert done.stdout == "notes\n" and done.stderr.count("--file -") == 1


def spawn(*flags, main=MAIN):
    return pexpect.spawn(main[0], [*main[1:], *map(str, flags)], timeout=60, dimensions=(24, 200))


@pytest.fixture(autouse=True)
def terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("PROMPT_TOOLKIT_NO_CPR", "1")  # nothing here answers where the cursor is


@pytest.mark.slow
@pytest.mark.parametrize("no_color", ["", "1"])
def test_colour_is_on_for_a_terminal_unless_no_color_is_set(mistral, monkeypatch, no_color):
    monkeypatch.setenv("NO_COLOR", no_color)
    flags = "--drafter", "model", "--draft-model", mistral, "--prompt", "Hi", "-m", 8
    assert (b"\x1b[32m" in spawn("--model", mistral, *flags).read()) == (not no_color)


@pytest.mark.slow
@pytest.mark.parametrize("has_extra", [True, False])
def test_in_a_chat_ctrl_c_stops_the_reply_and_keeps_the_conversation(endless, has_extra):
    without = f"import sys; sys.path[0] = {str(ROOT)!r}; sys.modules['prompt_toolkit'] = None"
    main = MAIN if has_extra else [sys.executable, "-c", f"{without}; import main; main.main()"]
    chat, prompts = spawn(*endless, "--chat", main=main), []
    chat.expect("Ctrl-C stops")
    assert (b"pip install prompt_toolkit" in chat.before) != has_extra
    for _ in range(2):
        chat.expect(">")
        chat.send("Hello\r")
        for _ in range(30):
            chat.expect(" [a-z]")
        chat.sendintr()
        chat.expect(r"Stopped.\r\nPrompt: ([\d,]+) ")
        prompts.append(int(chat.match[1].replace(b",", b"")))
    chat.expect(">")
    chat.sendeof()
    chat.expect(pexpect.EOF)
    assert chat.wait() == 0 and prompts[0] == 4 and prompts[1] > 20


@pytest.mark.slow
def test_a_chat_has_commands_history_and_pasting(tmp_path, mistral, tokenizer):
    chat = spawn("--model", mistral, "--chat", "--json", "-m", 2)

    def enter(keys, awaited):
        chat.expect_exact("\x1b[?2004h")  # the editor is ready
        chat.send(keys + "\r")
        chat.expect(awaited)

    def prompt_after(keys):
        enter(keys, r'"prompt_ids": (\[.*?\])')
        return json.loads(chat.match[1])

    alone = prompt_after("\x1b[200~one\r/exit\rtwo\x1b[201~")
    assert alone == tokenizer.encode_chat("one\n/exit\ntwo")
    second = prompt_after("hree\x01t")  # Ctrl-A goes to the line's start
    assert second[: len(alone)] == alone and tokenizer.decode(second).endswith("three")
    enter("/undo", "were removed")
    assert prompt_after("\x1b[A\x1b[A") == second
    enter("/clear", "cleared")
    enter("/?", "/retry")
    enter("/file absent.txt", "error: cannot read absent.txt")
    enter("/nonsense", "(?s)no command.*/undo")
    (tmp_path / "my notes").write_text("Notes\n")
    enter(f"/file '{tmp_path}/my notes'", "before your next")
    assert prompt_after("Well?") == tokenizer.encode_chat("Notes\n\nWell?")
    enter("/exit", pexpect.EOF)
    assert chat.wait() == 0
