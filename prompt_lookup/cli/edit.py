"""`--edit`: have the model rewrite each file or part with a change, and check the result.

Nearly all of such a reply is a copy, which is where prompt lookup is fastest. A retry copies the
first try, so it costs little.
"""

import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.cli import diffs
from prompt_lookup.cli.edit_input import open_parts
from prompt_lookup.cli.inputs import Inputs, gather
from prompt_lookup.cli.results import exit_status, print_json
from prompt_lookup.cli.session import Session
from prompt_lookup.cli.settings import EditSettings
from prompt_lookup.cli.stderr import note, say
from prompt_lookup.core.errors import ContextFullError, InputError
from prompt_lookup.editing import backups, checking, guards, saving
from prompt_lookup.editing.document import Document
from prompt_lookup.editing.ending import new_lines
from prompt_lookup.editing.guards import Findings
from prompt_lookup.editing.parts import Part
from prompt_lookup.editing.wording import again, wording_for
from prompt_lookup.engine.query import Query
from prompt_lookup.engine.reply import Reply
from prompt_lookup.system import signals

_GROWTH = 2  # the reply may have this many times the part's tokens
_SPARE = 512  # plus this many tokens


class _PartChat:
    """The conversation about one part."""

    def __init__(self, given: Inputs, session: Session, part: Part) -> None:
        self.part = part
        self.reply: Reply | None = None  # None until the model has answered
        self.lines: list[str] | None = None  # the new lines, if the reply is unambiguous
        self._given = given
        self._session = session
        context = session.model.args.max_position_embeddings
        name = part.document.name
        too_long = InputError(
            f"the model's context of {context:,} tokens cannot hold {part.name} twice; edit a "
            f"smaller part, as in {name}:10-50 or {name}::FUNCTION, or use another --model"
        )
        try:  # check before parsing, which is slow for a large file
            session.tokenizer.check_length("\n".join(map(str.lstrip, part.lines)), context)
        except ContextFullError:
            raise too_long from None
        self._wording = wording = wording_for(part, given.prompt)
        self._size = len(session.tokenizer.encode("\n".join(part.margin.shown)))
        limit = given.query.max_tokens or _GROWTH * self._size + _SPARE
        query = replace(
            given.query, max_tokens=limit, stop=wording.stop, prefill_response=wording.opening
        )
        if not self._add(query, given.after_files(wording.message)):
            raise too_long

    def _add(self, query: Query, *turns: str) -> bool:
        """Make the next request from the query and more turns. Return False if no reply fits."""
        query = replace(query, messages=[*(query.messages or ()), *turns])
        try:
            request = self._session.request(query)
        except ContextFullError:
            return False
        if len(request.prompt_ids) + self._size >= self._session.model.args.max_position_embeddings:
            return False
        self._query = query
        self._request = request
        return True

    def ask(self) -> Reply:
        self.reply = reply = self._session.answer(self._request)
        self._text = reply.text + (reply.stop_string or "")
        ran_out = reply.finish_reason == "length"
        self.lines = new_lines(self._text, self.part, self._wording.fence, ran_out)
        return reply

    def complain(self, cause: str) -> bool:
        """Tell the model what was wrong. Return False if there is no room for another try."""
        said = self._wording.opening + self._text.rstrip()
        retry = self._query.for_retry(self._request.sampler.seed + 1)
        if has_room := self._add(retry, said, again(self.part, self._given.prompt, cause)):
            self.reply = None
        return has_room


@dataclass
class _Failure:
    chats: list[_PartChat]  # the parts that a retry may fix
    cause: str  # the explanation for the model
    error: str  # the message for the user
    diff: bytes = b""

    @property
    def summary(self) -> str:
        """The error without its remedy, for the note before a retry."""
        return self.error.rpartition("; ")[0].partition(", so ")[0]


@dataclass
class _Edit:
    args: EditSettings
    instruction: str
    chats: list[_PartChat]
    as_seen: Callable[[str], str]
    diff: bytes = b""  # the diff that was shown
    written: bool = False
    refuted: dict[bytes, _Failure] = field(default_factory=dict)  # failed checks, by diff

    def show(self, diff: bytes) -> None:
        if diff != self.diff and not self.args.json:
            diffs.show(diff, self.args.color)
        self.diff = diff

    def settle(self) -> _Failure | None:
        """Judge the current replies, and write them if the flags or the user allow it."""
        if unclear := [chat for chat in self.chats if chat.lines is None]:
            return _unclear(unclear)
        versions = {}
        for old in dict.fromkeys(chat.part.document for chat in self.chats):
            changes = [(chat.part.span, chat.lines or []) for chat in self._about(old)]
            if (data := old.rewritten(changes, self.as_seen)) != old.data:
                versions[old] = data
        if not versions:
            error = "the model changed nothing; reword --prompt, or use a larger model"
            return _Failure(self.chats, "you changed nothing", error)

        diff = diffs.of(versions)
        can_ask = _is_at_a_terminal() and not self.args.json
        can_ask = can_ask and all(map(saving.is_writable, versions))
        questions = []  # findings that need the user's confirmation
        remarks = []  # findings that the flags have allowed
        for old in dict.fromkeys(chat.part.document for chat in self.chats):
            found = self._findings(old, versions.get(old))
            needs_approval = found.doubts + ([] if self.args.allow_deletions else found.losses)
            if not self.args.force and (found.faults or (needs_approval and not can_ask)):
                return self._refusal(old, found, needs_approval, diff, old in versions)
            if clauses := found.faults + found.doubts + found.losses:
                remarks.append(f"In {old.name}, {', and '.join(clauses)}.")
            questions += [] if self.args.force else needs_approval
        remarks += [f"{chat.part.name} is unchanged." for chat in self._idle(versions)]
        if not self.args.check or questions:
            self.show(diff)
        for remark in remarks:
            say(remark)
        must_ask = can_ask and (questions or not self.args.write)
        if diffs.user_agrees() if must_ask else self.args.write:
            return self._write(versions, diff)
        if self.args.write:
            raise InputError("you declined, so nothing is written; reword --prompt")
        note("Nothing is written; add --write to apply this.")
        return None

    def _refusal(
        self,
        old: Document,
        found: Findings,
        needs_approval: list[str],
        diff: bytes,
        is_changed: bool,
    ) -> _Failure:
        cause = ", and ".join(needs_approval + found.faults)
        flag = "--force" if found.faults or found.doubts else "--allow-deletions"
        remedy = "reword --prompt" if is_changed else "leave that file out"
        remedy += f", or add {flag} if that is right"
        error = f"in {old.name}, {cause}, so nothing is written; {remedy}"
        return _Failure(self._about(old), cause, error, diff)

    def _idle(self, versions: dict[Document, bytes]) -> list[_PartChat]:
        """Return the unchanged parts of files that change elsewhere."""
        return [x for x in self.chats if x.part.document in versions and x.lines == x.part.lines]

    def _about(self, document: Document) -> list[_PartChat]:
        return [chat for chat in self.chats if chat.part.document is document]

    def _findings(self, old: Document, data: bytes | None) -> Findings:
        if data is None:
            return Findings(doubts=["nothing would change"])
        new = Document(old.name, data)
        found = guards.findings(old, new, self.instruction)
        kept = set(new.lines)
        lossy = [i for i, x in enumerate(old.lines) if x not in kept and self.as_seen(x) != x]
        found.faults += guards.about_lines(
            lossy, "would lose characters that the model cannot spell"
        )
        return found

    def _write(self, versions: dict[Document, bytes], diff: bytes) -> _Failure | None:
        if diff in self.refuted:
            return self.refuted[diff]
        with signals.held():  # a signal ends the check, but waits while files are being moved
            backup = backups.write(versions)
            failed = self._check(backup) if self.args.check else None
            if not failed:
                if self.args.check:
                    backup.accept_changes()
                backup.keep()
                self.written = True
        if failed and not failed.could_run:
            self.show(diff)
            raise InputError("the check could not be run, so no file was changed; fix --check")
        if failed:
            error = f"the check {failed.how}, so no file was changed; reword --prompt"
            cause = f"the check failed:\n{failed.output}" if failed.output else "the check failed"
            self.refuted[diff] = _Failure(self.chats, cause, error, diff)
            return self.refuted[diff]
        self.show(diff)
        names = [old.name for old in versions]
        is_here = all(old.path.is_relative_to(Path.cwd()) for old in versions)
        undo = "--undo" if is_here else f"--undo {shlex.quote(names[0])}"
        note(f"Wrote {', '.join(names)}; {undo} takes that back.")
        return None

    def _check(self, backup: backups.Backup) -> checking.FailedCheck | None:
        """Run the user's check, and revert the edit unless it passes."""
        assert self.args.check
        failed: checking.FailedCheck | None = checking.FailedCheck("was interrupted", "")
        try:
            note("Running the check.")
            failed = checking.run_check(self.args.check, self.args.check_timeout, signals.check)
            for line in failed.output.splitlines() if failed else ():
                say(f"  {line}")
        finally:
            if failed:
                backup.bring_back_missing_files()
                if changed := backup.restore():
                    left = (f"{x.path}, whose old text is in {x.old_text}" for x in changed)
                    raise InputError(
                        f"the check {failed.how}, but the edit is still in {' and '.join(left)}; "
                        "that changed while the check ran, so take the edit out by hand"
                    )
        return failed


def _is_at_a_terminal() -> bool:
    """Return True if the user sees the diff in a terminal, and so can be asked to confirm."""
    return all(stream and stream.isatty() for stream in (sys.stdin, sys.stdout, sys.stderr))


def _unclear(chats: list[_PartChat]) -> _Failure:
    ran_out = any(chat.reply and chat.reply.finish_reason == "length" for chat in chats)
    remedy = "raise --max-tokens" if ran_out else "reword --prompt"
    error = (
        f"the reply ended before {chats[0].part.name} did, or its end or its indentation is "
        f"unclear, so nothing is written; {remedy}, or use a larger model"
    )
    cause = "it must be all that I gave you and no more, indented as it was, in one block"
    return _Failure([] if ran_out else chats, cause, error)


def run(args: EditSettings) -> int:
    given = gather(args)
    if not given.prompt.strip():
        raise InputError("the prompt is empty; say what to change")
    parts = open_parts(args)
    session = Session(args, given)
    # Build all the prompts first, so that a part that is too long is refused at once.
    chats = [_PartChat(given, session, part) for part in parts]
    edit = _Edit(args, given.prompt, chats, cache(partial(_as_seen, session.tokenizer)))
    replies: dict[_PartChat, Reply] = {}
    # Without a check, a retry gets a wrong edit past the guards as often as it fixes one.
    retries = int(bool(args.check)) if args.retries is None else args.retries
    tries = 0
    worst = None
    try:
        while True:
            tries += 1
            for chat in (chat for chat in chats if not chat.reply):
                if len(chats) > 1:
                    note(f"Editing {chat.part.name}")
                replies[chat] = chat.ask()
                if status := exit_status(replies[chat]):
                    note("Nothing is written.")
                    return status
            if not (failure := edit.settle()):
                return 0
            worst = max(failure, worst or failure, key=lambda x: bool(x.diff))
            if tries > retries:
                break
            if not [chat for chat in failure.chats if chat.complain(failure.cause)]:
                break
            note(f"Trying again: {failure.summary}.")
        edit.show(worst.diff)
        raise InputError(worst.error)
    finally:
        if args.json and replies:
            more: dict[str, Any] = {"diff": edit.diff.decode(errors="replace"), "tries": tries}
            more["edits"] = [
                {"edit": x.part.name, **reply.record()} for x, reply in replies.items()
            ]
            print_json(args, [*replies.values()][-1], written=edit.written, **more)


def _as_seen(tokenizer: Tokenizer, line: str) -> str:
    """Return the line after encoding and decoding, which may lose characters that the tokenizer
    lacks.
    """
    if line.isascii() and line.isprintable():
        return line
    return tokenizer.decode(tokenizer.encode(f"a\n{line}\na", bos=False)).lstrip()[2:-2]
