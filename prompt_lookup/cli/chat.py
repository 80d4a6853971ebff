"""A conversation in the terminal, or from a pipe."""

import os
import re
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.util import find_spec

from prompt_lookup.cli.command import run_idle_hooks
from prompt_lookup.cli.conversation import Round, how_many_to_drop, messages_of
from prompt_lookup.cli.inputs import Inputs, gather
from prompt_lookup.cli.results import exit_status
from prompt_lookup.cli.session import Session
from prompt_lookup.cli.settings import ChatSettings
from prompt_lookup.cli.stderr import note, say, to_stderr
from prompt_lookup.cli.texts import checked, read_files, read_lines, stdin
from prompt_lookup.core.errors import ContextFullError, InputError
from prompt_lookup.core.ranges import MAX_TOKENS
from prompt_lookup.engine.query import Query
from prompt_lookup.engine.request import Request
from prompt_lookup.system import signals

_COMMANDS = {
    "/help": "show this list, as /? does",
    "/file": "put a file's text before your next message: /file PATH",
    "/undo": "remove your last message and its reply",
    "/retry": "answer your last message again, sampling with a new seed",
    "/clear": "begin again, with no history and no files",
    "/exit": "leave, as Ctrl-D does",
}


class _Conversation:
    def __init__(self, given: Inputs, session: Session) -> None:
        self.status = 0
        self._query = given.query
        self._session = session
        self._files = given.files  # attached to the next message
        self._rounds: list[Round] = []
        self._n_dropped = 0  # the number of early rounds that no longer fit in the context

    def send(self, line: str, is_retry: bool = False) -> None:
        if not checked(line).strip():
            return
        query = self._query.for_retry(secrets.randbelow(10**6)) if is_retry else self._query
        request = self._request(query, [*self._rounds, Round(self._files, line)])
        reply = self._session.answer(request)
        if exit_status(reply) == 1:
            self.status = 1
        if reply.picks:
            message = reply.as_message(query.prefill_response)
            self._rounds.append(Round(self._files, line, message))
            self._files = []
        else:
            note("The reply had not begun, so that message is not in the conversation.")
        run_idle_hooks()
        signals.check()  # last, because the next line of input may never come

    def _request(self, query: Query, rounds: list[Round]) -> Request:
        """Return the request for the last round's reply.

        Old rounds are dropped to make room, unless the last round would not fit even then.
        """
        context = self._session.model.args.max_position_embeddings

        @cache
        def without(n_first: int) -> Request:
            return self._session.request(replace(query, messages=messages_of(rounds, n_first)))

        def length(n_first: int) -> int:
            try:
                return len(without(n_first).prompt_ids)
            except ContextFullError:
                return context

        most = len(rounds) - 1
        before = min(self._n_dropped, most)  # /undo and /clear remove rounds
        n = how_many_to_drop(length, before, most, context, query.max_tokens or MAX_TOKENS)
        try:
            request = without(n)
        except ContextFullError as error:
            if any(each.files for each in rounds):
                raise InputError(
                    f"{error}, or begin again with fewer files, as /clear does"
                ) from None
            raise
        if n > before:
            note(
                f"The context is nearly full, so the model no longer sees your first {n:,} of "
                f"{len(rounds):,} messages, or their replies. Any system prompt and files stay."
            )
        self._n_dropped = n
        return request

    def _retry(self) -> None:
        """Answer the last message again. If no new reply begins, the old one is kept."""
        rounds = self._rounds
        waiting = self._files
        self._rounds = rounds[:-1]
        self._files = rounds[-1].files
        try:
            self.send(rounds[-1].said, is_retry=True)
        finally:
            self._rounds = self._rounds if len(self._rounds) == len(rounds) else rounds
            self._files = waiting

    def obey(self, command: str, argument: str) -> None:
        if command == "/file" and argument not in ("", "-"):
            # A file that is dragged to a terminal arrives quoted or escaped.
            path = argument if os.path.exists(argument) else re.sub(r"\\(.)", r"\1", argument)
            path = os.path.expanduser(path.strip("'\""))
            self._files = [*self._files, *read_files([path])]
            say(f"{argument} will go before your next message.")
        elif command == "/undo" and self._rounds:
            self._files = self._rounds.pop().files + self._files
            say("Your last message and its reply were removed.")
        elif command == "/retry" and self._rounds:
            self._retry()
        elif command in ("/undo", "/retry"):
            say("There is nothing to undo.")
        elif command == "/clear":
            self._files = []
            self._rounds = []
            say("The conversation is cleared.")
        else:
            if command not in (*_COMMANDS, "/?"):
                say(f"There is no command {command}. To send that as text, begin with a space.")
            for name, meaning in _COMMANDS.items():
                say(f"{name:8}{meaning}")


def run(args: ChatSettings) -> int:
    stdin()  # refuse a closed stdin before the model loads
    given = gather(args)
    session = Session(args, given)
    session.tokenizer.encode_chat("?", args.system)  # with no chat template, refuse at once
    chat = _Conversation(given, session)
    chat.send(given.prompt)
    if not sys.stdin.isatty():
        for line in read_lines():
            chat.send(line)
        return chat.status
    for line in _typed_lines():
        command = re.fullmatch(r"(/[a-z]+|/\?)(?: +(.*?))?\s*", line)
        if command and command[1] == "/exit":
            break
        try:
            if command:
                chat.obey(command[1], command[2] or "")
            else:
                chat.send(line)
        except InputError as error:  # the conversation is intact, and a shorter message may fit
            say(f"error: {error}")
    return chat.status


def _typed_lines() -> Iterator[str]:
    read = _editor() if find_spec("prompt_toolkit") else _plain_editor()
    note("Ctrl-C stops a reply. Ctrl-D exits. /help lists the commands.")
    while True:
        try:
            yield read()
        except KeyboardInterrupt:
            signals.check()  # Ctrl-C leaves the chat open, and any other signal ends it
        except EOFError:
            return


def _editor() -> Callable[[], str]:
    """Return a function that reads a message. Its history is kept in memory, never on disk."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    output = create_output(always_prefer_tty=True)  # stdout may be redirected to a file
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
