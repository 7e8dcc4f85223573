"""Reads pages from one address. It can only GET, so it never asks a server to generate."""

import re
from base64 import b64encode
from contextlib import suppress
from dataclasses import dataclass
from http.client import HTTPException
from typing import Any, Self
from urllib.error import HTTPError
from urllib.parse import unquote, urlsplit
from urllib.request import HTTPRedirectHandler, ProxyHandler, Request, build_opener

import orjson

from sweepfit.common.errors import InputError, SweepfitError
from sweepfit.common.files import MB

MAX_ANSWER_MB = 100


class _SameServerOnly(HTTPRedirectHandler):
    """urllib would send the token on to wherever a redirect leads."""

    def redirect_request(self, req: Request, *answer: Any) -> Request | None:
        same = urlsplit(answer[-1])[:2] == urlsplit(req.full_url)[:2]
        return super().redirect_request(req, *answer) if same else None


@dataclass(frozen=True, repr=False)
class Address:
    url: str  # with no password, so it may be shown
    flag: str  # that gave it
    variable: str  # that holds its token
    authorization: str | None
    secrets: tuple[str, ...]

    @classmethod
    def of(cls, typed: str, flag: str, variable: str, token: str | None) -> Self:
        try:
            parts = urlsplit(typed.strip() if "://" in typed else f"http://{typed.strip()}")
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid or parts.query or parts.fragment or "@" in parts.path or not re.fullmatch("[!-~]+", typed.strip()):
            advice = f"Give one such as http://127.0.0.1:9090, with no query, and put any token in {variable}"
            raise InputError(f"the address of --{flag} is not valid. {advice}.", flag)  # it may hold a secret
        if token and not re.fullmatch("[ -~]+", token):
            raise InputError(f"{variable} has characters that a token cannot have. Set it again.")
        login, _, host = parts.netloc.rpartition("@")
        scheme, credential = ("Basic", b64encode(unquote(login).encode()).decode()) if login else ("Bearer", token)
        secrets = tuple(filter(None, [credential, token, unquote(parts.password or login)]))
        authorization = f"{scheme} {credential}" if credential else None
        return cls(f"{parts.scheme}://{host}{parts.path.rstrip('/')}", flag, variable, authorization, secrets)

    def quoted(self, text: object) -> str:
        """A server's words, fit to print: some repeat what they were sent."""
        words = str(text)
        for secret in self.secrets:
            words = words.replace(secret, "[secret]")
        return " ".join(words.split())[:300].rstrip(".")

    def get(self, path: str, timeout_s: float) -> bytes:
        request = Request(self.url + path, headers={"Authorization": self.authorization} if self.authorization else {})
        try:
            with build_opener(ProxyHandler({}), _SameServerOnly).open(request, timeout=timeout_s) as response:
                body: bytes = response.read(MAX_ANSWER_MB * MB + 1)
                cut = response.length
        except HTTPError as error:
            with error:
                raise self._refusal(error, path.partition("?")[0]) from None
        except (OSError, HTTPException, ValueError) as error:
            cause = getattr(error, "reason", error)
            why = getattr(cause, "strerror", None) or (cause if isinstance(cause, OSError) else "it is not HTTP")
            raise SweepfitError(f"cannot reach {self.url}: {self.quoted(why)}. Check --{self.flag}.") from None
        if len(body) > MAX_ANSWER_MB * MB or cut:
            raise SweepfitError(f"an answer from {self.url} was cut short, or is over {MAX_ANSWER_MB} MB. Try again.")
        return body

    def _refusal(self, error: HTTPError, page: str) -> SweepfitError:
        status = f"HTTP {error.code}"
        if error.code in (401, 403):
            problem = "refused the token" if self.authorization else "needs a token"
            return InputError(f"{self.url} {problem} ({status}). Put the right one in {self.variable}.")
        if error.code < 400:
            target = self.quoted(re.sub(r"[^/]*@|[?#].*", "", error.headers.get("Location", "")))
            advice = f"If that is no login page, give its address as --{self.flag}"
            return InputError(f"{self.url} redirects to another server, {target}. {advice}.", self.flag)
        if error.code == 404:
            return InputError(f"{self.url} has no {page} ({status}). Check --{self.flag}, and its path.", self.flag)
        words = error.reason
        with suppress(OSError, HTTPException, ValueError, LookupError, TypeError):
            words = orjson.loads(error.read(MB))["error"]
        return SweepfitError(f"{self.url} refused the request ({status}): {self.quoted(words)}.")
