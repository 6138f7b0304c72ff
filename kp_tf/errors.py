"""Errors caused by user input, which the command line prints without a traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class UserError(Exception):
    """An invalid argument, config or input file. The message names it and says how to fix it."""


class InputErrors(UserError):
    """Several input errors, reported together with one line each."""

    def __init__(self, errors: Iterable[UserError | OSError]) -> None:
        lines = (line for error in errors for line in get_error_lines(error))
        self.lines = list(dict.fromkeys(lines))
        super().__init__("\n".join(self.lines))


def suggest_name(unknown_name: object, names: Iterable[str]) -> str:
    """Returns a hint with the closest of `names`, or with all of them if none is close."""
    by_lower_case = {name.lower(): name for name in names}
    if matches := get_close_matches(str(unknown_name).lower(), by_lower_case, n=1, cutoff=0.5):
        return f"did you mean '{by_lower_case[matches[0]]}'?"
    return f"choose from {', '.join(by_lower_case.values())}"


def get_error_lines(error: UserError | OSError) -> list[str]:
    """Returns one line of text for each error that `error` represents."""
    if isinstance(error, InputErrors):
        return error.lines
    file = getattr(error, "filename", None)
    message = f"{file}: {error.strerror}" if isinstance(error, OSError) and file else str(error)
    return [" ".join(message.split())]


@contextmanager
def collect_errors(errors: list[UserError | OSError]) -> Iterator[None]:
    """Suppresses a `UserError` or `OSError` and appends it to `errors`."""
    try:
        yield
    except (UserError, OSError) as error:
        errors.append(error)
