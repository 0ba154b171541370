"""Who may use the server: whoever has the key, or else only this machine."""

import functools
import hmac
import ipaddress
import os
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from modelyard.errors import ConfigError
from modelyard.server.errors import ApiError

KEY_VARIABLE = "MODELYARD_API_KEY"


@dataclass(frozen=True)
class Access:
    key: str | None = field(repr=False)
    allow_no_key: bool

    @classmethod
    def from_environment(cls, *, allow_no_key: bool) -> "Access":
        key = os.environ.get(KEY_VARIABLE)
        if key is not None and not key.strip():
            raise ConfigError(f"{KEY_VARIABLE} is set, but empty. Give it a value, or unset it.")
        return cls(key and key.strip(), allow_no_key)

    @property
    def local_only(self) -> bool:
        return self.key is None and not self.allow_no_key

    def check_address(self, address: str) -> None:
        if self.local_only and not _is_loopback(address):
            raise ConfigError(
                f"Other machines can reach {address}, and there is no API key. "
                f"Set {KEY_VARIABLE}, or pass --allow-no-key to let anyone in."
            )

    def check_request(self, headers: Headers) -> None:
        if self.key is not None:
            scheme, _, given = headers.get("authorization", "").partition(" ")
            right = hmac.compare_digest(given.strip().encode("latin-1"), os.fsencode(self.key))
            if scheme.lower() != "bearer" or not right:
                message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
                raise ApiError(message, status=401, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        # Any web page can make a browser call a port on loopback, but not hide the name that it did so under.
        elif self.local_only and not all(map(_is_local, (f"//{headers.get('host')}", *headers.getlist("origin")))):
            raise ApiError(
                "Without an API key, this server answers only as localhost, and not to other sites' pages. "
                f"Start it with {KEY_VARIABLE} set, or with --allow-no-key.",
                status=403,
            )


@functools.lru_cache(64)
def _is_local(url: str) -> bool:
    try:
        return _is_loopback(urlsplit(url).hostname or "")
    except ValueError:
        return False


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
