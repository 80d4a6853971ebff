"""What main.py hands over to when the job is more than one plain prompt and its reply."""

from prompt_lookup.cli import batch, chat, edit, report, serve
from prompt_lookup.cli.inputs import Inputs
from prompt_lookup.cli.settings import Settings
from prompt_lookup.engine.engine import Engine

_MODES = {"batch": batch, "chat": chat, "edit": edit, "report": report, "serve": serve}


def run(settings: Settings, given: Inputs, engine: Engine) -> int:
    return _MODES[settings.mode].run(settings, given, engine)
