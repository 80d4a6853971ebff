"""`--undo`: restore the files of the last edit."""

import os
from pathlib import Path

from prompt_lookup.cli.settings import UndoSettings
from prompt_lookup.cli.stderr import note
from prompt_lookup.editing import backups
from prompt_lookup.editing.parts import path_and_selector
from prompt_lookup.system import signals


def run(args: UndoSettings) -> int:
    with signals.held():
        name, _ = path_and_selector(args.undo)
        paths = backups.undo(Path(os.path.realpath(name)) if name else None)
        note(f"Restored the old text of {', '.join(map(str, paths))}.")
    return 0
