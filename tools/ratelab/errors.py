"""Errors that a user can act on, with the exit code of each."""

from collections.abc import Iterator
from contextlib import contextmanager


class RatelabError(Exception):
    exit_code: int


class InputError(RatelabError):
    """Invalid usage or an invalid file. `location` is `file:line`, a file or a flag."""

    exit_code = 2

    def __init__(self, location: object, cause: str, fix: str = "") -> None:
        super().__init__(f"{location}: {cause}. {fix}".strip())
        self.location, self.cause, self.fix = str(location), cause, fix


class LabError(RatelabError):
    """The lab could not be provisioned or reached."""

    exit_code = 4


@contextmanager
def require_writable() -> Iterator[None]:
    """Report an unusable output path as an input error. Other errors, such as a full disk, propagate."""
    try:
        yield
    except (PermissionError, FileExistsError, NotADirectoryError) as error:
        raise InputError(error.filename, f"cannot be written: {error.strerror}", "Name another with --out.") from None
