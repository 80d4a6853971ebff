"""A conversation in the terminal, or from a pipe.

Each turn encodes the whole history afresh, so its reply is that of a new run. The decoder and
the drafter skip the prefix that they have seen.
"""

import os
import re
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.cli.command import run_idle_hooks
from prompt_lookup.cli.inputs import Inputs
from prompt_lookup.cli.results import exit_status
from prompt_lookup.cli.session import Session
from prompt_lookup.cli.settings import RETRY_TEMP, Settings
from prompt_lookup.cli.stderr import note, say, to_stderr
from prompt_lookup.cli.texts import checked, join, read_files, read_lines
from prompt_lookup.core.errors import InputError
from prompt_lookup.core.runner import Runner
from prompt_lookup.system import signals

_COMMANDS = {
    "/help": "show this",
    "/file": "put a file's text before your next message: /file PATH",
    "/undo": "take back your last message, and its reply",
    "/retry": "answer your last message again, sampling with a new seed",
    "/clear": "begin again, with no history and no files",
    "/exit": "leave, as Ctrl-D does",
}


class _Conversation:
    def __init__(self, args: Settings, given: Inputs, session: Session) -> None:
        self.status = 0
        self._args = args
        self._session = session
        self._files: list[str] = given.documents  # for the next message
        self._turns: list[tuple[list[str], str, dict[str, Any]]] = []  # files, line, reply

    def send(self, line: str, afresh: bool = False) -> None:
        if not checked(line).strip():
            return
        messages: list[dict[str, Any]] = []
        for files, said, reply_turn in self._turns:
            messages.append({"role": "user", "content": join([*files, said])})
            messages.append(reply_turn)
        messages.append({"role": "user", "content": join([*self._files, line])})
        args = self._args
        if afresh:  # a greedy reply would only come again
            args = replace(args, temp=args.temp or RETRY_TEMP, seed=secrets.randbelow(10**6))
        reply = self._session.answer(
            args, self._session.prompt(messages, args.prefill_response or "")
        )
        if exit_status(reply) == 1:
            self.status = 1
        if reply.picks:
            self._turns.append((self._files, line, reply.as_message(args.prefill_response or "")))
            self._files = []
        else:
            note("The reply had not begun, so that message is not in the conversation.")
        signals.check()
        run_idle_hooks()

    def _retry(self) -> None:
        """If no new reply begins, the old one stands."""
        turns = self._turns
        waiting = self._files
        self._turns = turns[:-1]
        self._files = turns[-1][0]
        try:
            self.send(turns[-1][1], afresh=True)
        finally:
            self._turns = self._turns if len(self._turns) == len(turns) else turns
            self._files = waiting

    def obey(self, command: str, argument: str) -> None:
        if command == "/file" and argument not in ("", "-"):
            # A file that is dragged to a terminal arrives quoted or escaped.
            path = argument if os.path.exists(argument) else re.sub(r"\\(.)", r"\1", argument)
            self._files = self._files + read_files([os.path.expanduser(path.strip("'\""))])
            say(f"{argument} will go before your next message.")
        elif command == "/undo" and self._turns:
            self._files = self._turns.pop()[0] + self._files
            say("Your last message and its reply are taken back.")
        elif command == "/retry" and self._turns:
            self._retry()
        elif command in ("/undo", "/retry"):
            say("There is nothing to take back.")
        elif command == "/clear":
            self._files = []
            self._turns = []
            say("The conversation is cleared.")
        else:
            if command not in _COMMANDS:
                say(f"There is no command {command}. To send that as text, begin with a space.")
            for name, meaning in _COMMANDS.items():
                say(f"{name:8}{meaning}")


def run(args: Settings, given: Inputs, model: Runner, tokenizer: Tokenizer) -> int:
    tokenizer.encode_chat("?", args.system)  # with no chat template, refuse at once
    chat = _Conversation(args, given, Session(args, given, model, tokenizer))
    chat.send(given.prompt)
    if not sys.stdin.isatty():
        for line in read_lines():
            chat.send(line)
        return chat.status
    for line in _typed_lines():
        command = re.fullmatch(r"(/[a-z]+)(?: +(.*?))?\s*", line)
        if command and command[1] == "/exit":
            break
        try:
            if command:
                chat.obey(command[1], command[2] or "")
            else:
                chat.send(line)
        except InputError as error:  # the conversation stands, and a shorter message may fit
            say(f"error: {error}")
    return chat.status


def _typed_lines() -> Iterator[str]:
    read = _editor() if find_spec("prompt_toolkit") else _plain_editor()
    note("Ctrl-C stops a reply. Ctrl-D leaves. /help lists the commands.")
    while True:
        try:
            yield read()
        except KeyboardInterrupt:
            signals.check()  # only Ctrl-C leaves a chat open
        except EOFError:
            return


def _editor() -> Callable[[], str]:
    """Its history lasts for this chat, so nothing typed is written to disk."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    output = create_output(always_prefer_tty=True)  # stdout may be a file of the replies
    return PromptSession[str]("> ", output=output).prompt


def _plain_editor() -> Callable[[], str]:
    note('Better line editing needs the extra "chat"; run: pip install prompt_toolkit')
    with suppress(ImportError):
        import readline  # gives input() its line editing

        if "libedit" not in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")  # a paste is one turn

    def read() -> str:
        if not sys.stdout.isatty():  # input() would write its prompt among the replies
            to_stderr("> ")
        try:
            return input("> " if sys.stdout.isatty() else "")
        except (KeyboardInterrupt, EOFError):
            say("")
            raise

    return read
