"""Errors that a user can correct. The command line prints them and exits with status 2."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class PatchkitError(Exception):
    """Names the invalid value and the remedy. It never quotes forget data."""


class InvalidInput(PatchkitError):
    """A file, model or setting cannot be used."""


class BaseMismatch(PatchkitError):
    """The model is not the one that the patch was computed on."""


class Refused(PatchkitError):
    """The action is understood but unsafe or impossible."""


class MissingExtra(PatchkitError):
    """An optional dependency is not installed."""


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Wrap imports of optional libraries, so that a missing one names the extra that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f"This needs {error.name}, from the [{extra}] extra. In a clone of patchkit, run: pip install '.[{extra}]'"
        ) from error


def format_truncated_list(names: Iterable[str], limit: int = 5) -> str:
    """Join the first `limit` names, and count the others."""
    all_names = list(names)
    remainder = f" and {len(all_names) - limit} more" if len(all_names) > limit else ""
    return ", ".join(all_names[:limit]) + remainder
