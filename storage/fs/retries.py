"""Trying a web request again when its server is busy, or drops the connection."""

import email.utils
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

Answer = TypeVar("Answer")

MOST_ATTEMPTS = 8
# A host that refuses the connection is seldom back within seconds, and may have thousands of our images.
MOST_ATTEMPTS_TO_CONNECT = 3
FIRST_PAUSE = 0.1
LONGEST_PAUSE = 120.0


def with_retries(request: Callable[[], Answer]) -> Answer:
    """Make a request, pausing twice as long after each passing failure, or as long as the server asks."""
    import tenacity

    backoff = tenacity.wait_exponential(FIRST_PAUSE) + tenacity.wait_random(0, FIRST_PAUSE)
    return tenacity.Retrying(
        stop=lambda state: state.attempt_number >= _attempts_deserved(_cause(state)),
        wait=lambda state: min(max(backoff(state), _pause_asked_for(_cause(state))), LONGEST_PAUSE),
        reraise=True,
    )(request)


def _cause(state: Any) -> BaseException:
    """fsspec reports any failure to look a file up as its absence, with the real error as the cause."""
    error: BaseException = state.outcome.exception()
    return (error.__cause__ or error) if isinstance(error, FileNotFoundError) else error


def _attempts_deserved(error: BaseException) -> int:
    import aiohttp

    if isinstance(error, aiohttp.ClientResponseError):
        return MOST_ATTEMPTS if error.status in (408, 429) or error.status >= 500 else 1
    if isinstance(error, aiohttp.ClientConnectorError | TimeoutError):
        return MOST_ATTEMPTS_TO_CONNECT
    return (
        MOST_ATTEMPTS if isinstance(error, aiohttp.ClientConnectionError | aiohttp.ClientPayloadError) else 1
    )


def _pause_asked_for(error: BaseException) -> float:
    """Read `Retry-After`, which is a number of seconds or a date."""
    header = (getattr(error, "headers", None) or {}).get("Retry-After", "")
    with suppress(ValueError):
        return float(header)
    with suppress(ValueError):
        return email.utils.parsedate_to_datetime(header).timestamp() - time.time()
    return 0.0
