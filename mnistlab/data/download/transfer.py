"""Bringing one URL to one file, in bounded time and space."""

import time
from collections.abc import Iterator
from http.client import responses
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit
from urllib.request import url2pathname

import requests
import urllib3
from requests.adapters import HTTPAdapter, Retry

from mnistlab.data.limits import MIB
from mnistlab.data.progress import Progress
from mnistlab.errors import MnistlabError

TIMEOUT_S = 5
SLOWEST_BYTES_PER_S = 1024
TRANSFERS = 5  # the first, and those that resume it


class RetryWithoutReading(Retry):
    """urllib3 would read the body of a failed answer to its end, which may never come."""

    def increment(self, *args: Any, **details: Any) -> Self:
        if (response := details.get("response")) is not None:
            response.close()
        return super().increment(*args, **details)


RETRY = RetryWithoutReading(
    total=2,
    read=False,
    connect=0,
    other=0,
    status_forcelist=(429, 500, 502, 503, 504),
    backoff_factor=0.25,
    respect_retry_after_header=False,  # the next mirror is a better use of the time
    raise_on_status=False,
)


class DownloadError(MnistlabError):
    """Why a URL gave no file. It never quotes the URL or a library's message, which may hold credentials."""


class BrokenTransfer(DownloadError):
    """The body began and did not end, so it may be resumed."""


def download(url: str, target: Path, limit_bytes: int, progress: Progress) -> None:
    """Save the bytes as they were sent: readers undo gzip, whether the file or the server added it."""
    parts = urlsplit(url)
    if parts.scheme == "file":
        _copy(Path(url2pathname(parts.path)), target, limit_bytes)
        return
    target.touch()
    with requests.Session() as session:
        session.headers["Accept-Encoding"] = "identity"
        session.hooks["response"].append(_skip_body_of_redirect)
        session.mount("http://", HTTPAdapter(max_retries=RETRY))
        session.mount("https://", HTTPAdapter(max_retries=RETRY))
        for transfer in range(1, TRANSFERS + 1):
            had = target.stat().st_size
            try:
                _transfer(session, url, target, limit_bytes, progress)
                return
            except BrokenTransfer:
                if transfer == TRANSFERS or target.stat().st_size <= had:
                    raise


def _skip_body_of_redirect(response: requests.Response, **_: Any) -> None:
    """requests would hold it in memory, however long it is."""
    if response.is_redirect:
        response.close()


def _copy(source: Path, target: Path, limit_bytes: int) -> None:
    try:
        with source.open("rb") as file:
            data = file.read(limit_bytes + 1)
    except OSError as error:
        raise DownloadError(f"{source.name}: {error.strerror}") from error
    _check_length(target, len(data), limit_bytes)
    target.write_bytes(data)


def _transfer(
    session: requests.Session, url: str, target: Path, limit_bytes: int, progress: Progress
) -> None:
    """Fetch what `target` lacks, or all of it if the server cannot resume."""
    had = target.stat().st_size
    with _get(session, url, {"Range": f"bytes={had}-"} if had else {}) as response:
        if not response.ok:
            status = response.status_code
            raise DownloadError(f"{target.name}: HTTP {status} {responses.get(status, '')}".strip())
        done = had if response.status_code == requests.codes.partial_content else 0
        total = done + response.raw.length_remaining if response.raw.length_remaining else None
        with target.open("ab" if done else "wb") as file:
            for piece in _body(response, target.name):
                done += file.write(piece)
                _check_length(target, total or done, limit_bytes)
                progress(f"downloading {target.name}", done, total)


def _get(session: requests.Session, url: str, headers: dict[str, str]) -> requests.Response:
    try:
        return session.get(url, headers=headers, stream=True, timeout=TIMEOUT_S)
    except requests.Timeout:
        cause = f"no answer in {TIMEOUT_S} s"
    except requests.exceptions.ProxyError:
        cause = "the proxy could not be used"
    except requests.exceptions.SSLError:
        cause = "no trusted TLS connection (REQUESTS_CA_BUNDLE names other authorities)"
    except requests.TooManyRedirects:
        cause = "too many redirects"
    except requests.exceptions.InvalidSchema:
        cause = "a redirect or the proxy is not HTTP (for SOCKS: pip install 'requests[socks]')"
    except (OSError, ValueError) as error:
        cause = _system_cause(error) or f"the request failed ({type(error).__name__})"
    raise DownloadError(cause)


def _system_cause(error: BaseException | None) -> str | None:
    """The operating system's own words, such as `connection refused`, from deep in the chain."""
    while error is not None:
        if isinstance(error, OSError) and error.strerror:
            return error.strerror.lower()
        error = error.__cause__ or error.__context__
    return None


def _body(response: requests.Response, name: str) -> Iterator[bytes]:
    since, received = time.monotonic(), 0
    try:
        while piece := response.raw.read1(MIB, decode_content=False):
            yield piece
            received += len(piece)
            if (elapsed := time.monotonic() - since) > TIMEOUT_S:
                if received < SLOWEST_BYTES_PER_S * elapsed:
                    raise DownloadError(f"{name} came at under {SLOWEST_BYTES_PER_S:,} bytes a second")
                since, received = time.monotonic(), 0
    except urllib3.exceptions.ReadTimeoutError:
        raise BrokenTransfer(f"{name} stalled for {TIMEOUT_S} s") from None
    except urllib3.exceptions.HTTPError:
        raise BrokenTransfer(f"{name} was cut short") from None


def _check_length(target: Path, length: int, limit_bytes: int) -> None:
    if length > limit_bytes:
        raise DownloadError(
            f"{target.name} is larger than {limit_bytes // MIB} MiB, so it is not this dataset"
        )
