"""Bad input is reported in one line that names the cause and the remedy."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec


class InputError(ValueError):
    """A problem that the user can fix. The message names the cause and the remedy."""


class SettingError(InputError):
    """A setting has an invalid value. `setting` is its name."""

    def __init__(self, setting: str, message: str) -> None:
        super().__init__(setting, message)
        self.setting = setting

    def __str__(self) -> str:
        return self.args[1]


class ContextFullError(InputError):
    """The prompt leaves no room for a reply."""

    def __init__(self, tokens: str, context: int) -> None:
        super().__init__(tokens, context)

    def __str__(self) -> str:
        return (
            f"the prompt has {self.args[0]} tokens, which fill the model's context of "
            f"{self.args[1]:,}; shorten it"
        )


@contextmanager
def reading(what: object, remedy: str = "download or convert the model again") -> Iterator[None]:
    """Turn any error into an `InputError` about this file. Some parsers raise a bare Exception."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else error
        cause = f"it lacks {error}" if isinstance(error, KeyError) else cause
        raise InputError(f"cannot read {what} ({cause}); {remedy}") from error


@contextmanager
def writing(what: object, remedy: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {what} ({error.strerror}); {remedy}") from error


def foreign_object_error(what: str, given: object) -> InputError:
    """Return the error for an mlx-lm object that was passed in place of this package's own.

    mlx-lm's functions have the same names as ours, so the two are easily confused.
    """
    return InputError(
        f"the {what} is a {type(given).__name__}, which this package cannot use; get one from "
        "load(name), or call from_mlx_lm(model, tokenizer) on what mlx_lm.load returned"
    )


def require(purpose: str, extra: str, *modules: str) -> None:
    """Refuse if an optional extra is not installed."""
    if missing := [name.replace("_", "-") for name in modules if not find_spec(name)]:
        python = " (with Python 3.11 or later)" if extra == "mlx-lm" else ""
        raise InputError(
            f'{purpose} needs the extra "{extra}"{python}; run: pip install {" ".join(missing)}'
        )
