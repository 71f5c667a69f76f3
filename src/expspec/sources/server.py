"""Requests to an OpenAI-compatible server that the user names. Its key stays in the environment."""

import ipaddress
import os
import time
from typing import Any
from urllib.parse import urlsplit

import httpx

from expspec.core.errors import ExpspecError
from expspec.core.secrets import MASK, redact_text

_PAUSES = (1, 4, 15)
_BUSY = (429, 502, 503, 504)
_TIMEOUT = httpx.Timeout(1800, connect=10)
"""A long completion may wait behind many others."""


class Rejected(ExpspecError):
    """The server answered with an error."""

    def __init__(self, status: int, message: str, fix: str) -> None:
        super().__init__(message, fix=fix)
        self.status = status


class Server:
    """`url` is the API's base, to which `/v1` is added if it has no path. `key_env` names the key's variable."""

    def __init__(self, url: str, key_env: str | None = None) -> None:
        self.url, host = _base(url)
        self._key = _key(key_env) if key_env else ""
        # No redirect is followed, since it would send the prompts to a server that the user did not name.
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=_TIMEOUT,
            follow_redirects=False,
            trust_env=not _is_loopback(host),
        )

    def close(self) -> None:
        self._client.close()

    def request(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """The JSON answer to a GET or, with a body, a POST. A busy server and a dropped connection are tried again."""
        url = f"{self.url}/{path}"
        for pause in (*_PAUSES, None):
            try:
                response = self._client.request("GET" if body is None else "POST", url, json=body)
                if response.status_code not in _BUSY or pause is None:
                    break
            except httpx.HTTPError as error:
                if pause is None or not isinstance(error, httpx.RemoteProtocolError | httpx.ReadError):
                    message = f"No answer from {url}: {self._quoted(str(error) or type(error).__name__)}."
                    raise ExpspecError(message, fix="Check that the server is up, and its address.") from None
            time.sleep(pause)
        if not response.is_success:
            message = f"{url} answered {response.status_code}: {self._quoted(response.text) or response.reason_phrase}"
            raise Rejected(response.status_code, message, _fix_for(response))
        try:
            return response.json()
        except ValueError:
            raise self.unreadable(path, response.text) from None

    def unreadable(self, path: str, answer: object) -> ExpspecError:
        message = f"{self.url}/{path} did not answer as the OpenAI API does: {self._quoted(str(answer))}"
        return ExpspecError(message, fix="Give the API's base address, which usually ends in /v1.")

    def _quoted(self, text: str) -> str:
        """A server may repeat the key in its answer."""
        text = text.replace(self._key, MASK) if self._key else text
        return " ".join(redact_text(text[:10_000]).split())[:300]


def _base(url: str) -> tuple[str, str]:
    """The address and its host. The messages do not repeat it, since it may hold a password."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.port != 0 and bool(httpx.URL(url).host)
    except (ValueError, httpx.InvalidURL):
        is_valid = False
    if not is_valid:
        raise ExpspecError("`--server` is not an HTTP address.", fix="Give one such as http://localhost:8000/v1.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        fix = "Leave them out. Put a key in an environment variable, and name that with `--server-key-env`."
        raise ExpspecError("`--server` has a user name, a password or a query, which would be recorded.", fix=fix)
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/') or '/v1'}", parts.hostname or ""


def _key(name: str) -> str:
    """The messages do not repeat the name, since it may be the key itself."""
    if not (key := os.environ.get(name, "").strip()):
        fix = "Export the key, and give the name of its variable, such as OPENAI_API_KEY."
        raise ExpspecError("The variable that `--server-key-env` names is not set.", fix=fix)
    if not (key.isascii() and key.isprintable()):
        raise ExpspecError("The server's key has characters that HTTP cannot send.", fix="Export it again.")
    return key


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _fix_for(response: httpx.Response) -> str:
    if response.status_code in (401, 403):
        return "Put the server's key in an environment variable, and name that with `--server-key-env`."
    if response.is_redirect:
        return "Redirects are not followed. Give the address that it leads to."
    return "Check the address and `--server-model`, and see the server's log."
