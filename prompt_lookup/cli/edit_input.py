"""Lock, read and check the files of `--edit`, before the model loads."""

import os
from pathlib import Path

from prompt_lookup.cli.command import at_end
from prompt_lookup.cli.settings import EditSettings
from prompt_lookup.cli.stderr import note_later
from prompt_lookup.cli.texts import read_utf8
from prompt_lookup.core.errors import InputError
from prompt_lookup.editing import backups
from prompt_lookup.editing.checking import check_syntax
from prompt_lookup.editing.parts import Part, find_parts, path_and_selector
from prompt_lookup.editing.saving import is_writable
from prompt_lookup.editing.tree_sitter_outline import WHEELS, is_installed


def open_parts(args: EditSettings) -> list[Part]:
    paths = [Path(os.path.realpath(path_and_selector(name)[0])) for name in args.edit]
    at_end.enter_context(backups.locked(paths))
    backups.recover(paths, may_write=args.write)
    if args.check:
        check_syntax(args.check)
    parts = find_parts(args.edit, _read)
    for old in dict.fromkeys(part.document for part in parts):
        if old.language in WHEELS and not is_installed(old.language):
            note_later(f'Without the extra "edit", the syntax of {old.name} is not checked.')
        if args.write and not is_writable(old):
            raise InputError(f"{old.name} or its folder is read-only; fix that, or drop --write")
    return parts


def _read(path: str) -> bytes:
    if path == "-" or (os.path.exists(path) and not os.path.isfile(path)):
        raise InputError(f"{path} is not a regular file; give --edit a text file")
    return read_utf8(path)
