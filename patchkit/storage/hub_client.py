"""Timeouts, retries and error translation for requests to the Hub."""

import json
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from huggingface_hub import errors, get_session
from huggingface_hub.utils import httpx, parse_ratelimit_headers

from patchkit.errors import InvalidInput, Refused
from patchkit.progress import log

T = TypeVar("T")

RETRY_DELAYS_SECONDS = (1, 2, 4, 8, 16)  # A delay in the response's headers takes precedence.
MAX_RETRY_DELAY_SECONDS = 300  # The Hub's rate limits reset every five minutes.
TIMEOUT_SECONDS = 120  # For each connect, read and write. The client has no timeout by default.
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
# hf_xet raises built-in exception types, and gives the HTTP status only in the message.
_XET_STATUS = re.compile(r"HTTP status (?:client|server) error \((\d{3})")
_XET_INTERNAL_ERROR = "Internal error: "  # The prefix of hf_xet's error for a response that it cannot parse.
_CLIENT_ERRORS = (httpx.HTTPError, json.JSONDecodeError, OSError, RuntimeError, ValueError)
_ADVICE_BY_STATUS = {
    401: "The access token is missing or not valid. Run `hf auth login`, or set HF_TOKEN.",
    403: "The access token lacks permission. Publishing needs a token with write access to that owner or "
    "repository, and a gated base needs its terms accepted.",
}
_HOOKS_LOCK = threading.Lock()


def retry_with_backoff(operation: Callable[[], T]) -> T:
    """Call the idempotent `operation`, and retry it after a lost response, a rate limit or a server error."""
    for default_delay in RETRY_DELAYS_SECONDS:
        try:
            return _run_with_timeout(operation)
        except _CLIENT_ERRORS as error:
            cause = _get_cause(error)
            if get_http_status(cause) not in _TRANSIENT_STATUSES and not _is_lost_response(cause):
                raise
            delay = default_delay
            if isinstance(cause, errors.HfHubHTTPError):
                delay = _get_requested_delay(cause.response) or default_delay
            log.warning("The Hub %s. Trying again in %d s.", _describe_response(cause), delay)
            time.sleep(delay)
    return _run_with_timeout(operation)


@contextmanager
def translate_hub_errors(action: str) -> Iterator[None]:
    """Convert each error of the Hub client to a `PatchkitError` whose one-line message begins "Cannot `action`"."""
    try:
        yield
    except errors.GatedRepoError:
        raise InvalidInput(
            f"Cannot {action}: it is gated. Accept its terms on the Hub, then run `hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise InvalidInput(f"Cannot {action}: the repository does not have that revision.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InvalidInput(
            f"Cannot {action}: it is neither a directory nor a Hub repository that you can access. "
            "If it is private, run `hf auth login`."
        ) from None
    except errors.RemoteEntryNotFoundError:
        raise InvalidInput(f"Cannot {action}: the repository does not have that file.") from None
    except errors.LocalEntryNotFoundError as error:
        status = get_http_status(error.__cause__ or error)
        reason = f"answered {status}" if status else "cannot be reached"
        raise InvalidInput(
            f"Cannot {action}: it is not a directory, is not complete in the cache, and the Hub {reason}."
        ) from None
    except errors.OfflineModeIsEnabled:
        raise InvalidInput(f"Cannot {action}: the Hub cannot be reached, because HF_HUB_OFFLINE is set.") from None
    except _CLIENT_ERRORS as error:
        cause = _get_cause(error)
        if not (isinstance(cause, httpx.HTTPError) or get_http_status(cause) or _is_lost_response(cause)):
            raise
        advice = _ADVICE_BY_STATUS.get(get_http_status(cause), "It is safe to run the command again.")
        raise Refused(f"Cannot {action}: the Hub {_describe_response(cause)}. {advice}") from None


def get_http_status(error: BaseException) -> int:
    """Return the HTTP status that caused `error`, or 0 if there was no response."""
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code
    match = _XET_STATUS.search(str(error))
    return int(match[1]) if match else 0


def _get_cause(error: BaseException) -> BaseException:
    """Unwrap the RuntimeError that the client raises for a failed LFS upload."""
    if isinstance(error, RuntimeError) and error.__cause__:
        return error.__cause__
    return error


def _is_lost_response(error: BaseException) -> bool:
    """The client parses some responses before it checks their status, so an error page can be a JSONDecodeError."""
    if isinstance(error, errors.OfflineModeIsEnabled) or get_http_status(error):
        return False
    if isinstance(error, RuntimeError):
        return str(error).startswith(_XET_INTERNAL_ERROR)
    return isinstance(error, httpx.TransportError | json.JSONDecodeError | ConnectionError | TimeoutError)


def _describe_response(error: BaseException) -> str:
    """Omit hf_xet's message, because it includes a storage URL, which can be presigned."""
    status = get_http_status(error)
    if not status:
        return "gave no usable reply"
    if isinstance(error, errors.HfHubHTTPError) and error.server_message:
        return f"answered {status} ({' '.join(error.server_message.split())[:200]})"
    return f"answered {status}"


def _get_requested_delay(response: httpx.Response) -> int:
    """Return the seconds that the RateLimit or Retry-After header requests, or 0."""
    rate_limit = parse_ratelimit_headers(response.headers)
    if rate_limit and not rate_limit.remaining:
        return min(rate_limit.reset_in_seconds + 1, MAX_RETRY_DELAY_SECONDS)
    retry_after = response.headers.get("Retry-After", "")
    return min(int(retry_after), MAX_RETRY_DELAY_SECONDS) if retry_after.isdecimal() else 0


def _run_with_timeout(operation: Callable[[], T]) -> T:
    """Give each request that this thread sends during `operation` a timeout, if it has none.

    Most `HfApi` methods take no timeout, and every thread shares their HTTP client. A request hook leaves the
    client's settings and the requests of other threads unchanged.
    """
    thread_id = threading.get_ident()

    def set_timeout(request: httpx.Request) -> None:
        if threading.get_ident() == thread_id and not request.extensions.get("timeout", {}).get("read"):
            request.extensions["timeout"] = httpx.Timeout(TIMEOUT_SECONDS).as_dict()

    hooks = get_session().event_hooks
    # The list is replaced and not mutated, because another thread can be iterating over it.
    with _HOOKS_LOCK:
        hooks["request"] = [*hooks["request"], set_timeout]
    try:
        return operation()
    finally:
        with _HOOKS_LOCK:
            hooks["request"] = [hook for hook in hooks["request"] if hook is not set_timeout]
