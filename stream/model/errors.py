"""Expected failures, and how any failure is put into words."""

import traceback
from collections.abc import Callable
from typing import Literal, NamedTuple

Level = Literal["info", "warning", "error"]
Log = Callable[[str, Level], None]


class KinestreamError(Exception):
    """An expected failure. Its message is one line that names the cause."""

    status = 1  # of the command that it ends


class Bug(NamedTuple):
    """An unexpected exception that has been contained, in words."""

    part: str
    description: str
    place: str

    @staticmethod
    def of(part: str, error: BaseException) -> "Bug":
        return Bug(part, describe(error), place_of(error))


def describe(error: BaseException) -> str:
    """One line for any exception, looking through the groups that trio wraps around it."""
    error = innermost_error(error)
    if isinstance(error, KinestreamError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return f"{type(error).__name__}: {error}"


def place_of(error: BaseException) -> str:
    frame = traceback.extract_tb(innermost_error(error).__traceback__)[-1]
    return f"{frame.filename}:{frame.lineno}"


def innermost_error(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
