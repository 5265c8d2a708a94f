"""Tries a request again after a passing error, and puts any other into words that hold no secret."""

import random
import re
import time
from collections.abc import Callable, Iterator
from typing import TypeVar
from urllib.parse import urlsplit

from stoker_protocol.files.description import BadFile, quoted

T = TypeVar("T")

ATTEMPTS = 8
FIRST_PAUSE_SECONDS = 0.1  # it doubles each time

# By name, since the clients' packages may be missing.
_PASSING = {
    *("ConnectionError", "TimeoutError", "IncompleteReadError"),  # Python's, and botocore's of the same names
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
    *("HTTPClientError", "ServiceRequestError", "ServiceResponseError"),  # botocore, and Azure
}
_LASTING = {"SSLCertVerificationError", "SSLError"}
_jitter = random.SystemRandom()  # the global generator is seeded for the user's code


class Passing(BadFile):
    """The last attempt met an error that another one may not."""


def attempted(path: str, request: Callable[[], T], *, once: bool = False) -> T:
    attempt = 1
    while True:
        try:
            return request()
        except (BadFile, MemoryError):
            raise
        except Exception as error:
            cause, passing = _in_words(error, path), _is_passing(error)
        # Raised out here, with no context: a client's error may have the whole URL in it.
        if not passing:
            raise BadFile(f"{quoted(path)} cannot be read: {cause}")
        if once or attempt == ATTEMPTS:
            raise Passing(f"{quoted(path)} could not be read in {attempt} attempts: {cause}")
        time.sleep(FIRST_PAUSE_SECONDS * 2 ** (attempt - 1) * _jitter.uniform(0.75, 1.25))
        attempt += 1


def _is_passing(error: BaseException) -> bool:
    names = {cls.__name__ for each in _chain(error) for cls in type(each).__mro__}
    if names & _PASSING:
        return not names & _LASTING
    status = _status(error) or 0
    return status in (408, 429) or status >= 500


def _status(error: BaseException) -> int | None:
    for each in _chain(error):
        found = [getattr(each, name, None) for name in ("status", "status_code")]
        if isinstance(response := getattr(each, "response", None), dict):
            found.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
        for status in found if any(found) else [getattr(each, "code", None)]:
            if isinstance(status, int) and status >= 400:
                return status
    return None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _in_words(error: Exception, path: str) -> str:
    if isinstance(error, PermissionError) or _status(error) in (401, 403):
        return f"access is forbidden ({_scrubbed(error, path)}), so check the credentials and storage_options"
    if isinstance(error, FileNotFoundError):
        return "it does not exist"
    return _scrubbed(error, path)


def _scrubbed(error: Exception, path: str) -> str:
    words = " ".join(str(error).split()) or type(error).__name__
    words = re.sub(r"(?<=://)[^/\s]*:[^/\s]*@|\?[^\s'\"]*=[^\s'\"]*", "", words)
    try:
        password = urlsplit(path).password
    except ValueError:
        return "it is no valid URL"
    return words.replace(password, "...") if password else words
