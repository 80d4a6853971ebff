"""Access control.

Listening on loopback is not enough, because a web page can reach loopback too.
"""

import re
from collections.abc import Collection
from secrets import compare_digest

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp

from prompt_lookup.server.bodies import Refusal

_LOOPBACK = {"localhost", "127.0.0.1", "::1"}
# The names that Docker, Podman, Lima and OrbStack give to their host machine.
_FROM_A_CONTAINER = re.compile(r"(host|gateway)\.(docker|containers|lima|orb)\.internal")


def check_host(request: Request, hosts: Collection[str] | None, key: str | None) -> None:
    """Refuse an unknown Host header, since a web page could point its own domain at loopback.

    If `hosts` is None, only the API key protects the server.
    """
    host = re.sub(r":\d+$", "", request.headers.get("host", "")).strip("[]").lower()
    if hosts is None or host in {*_LOOPBACK, *hosts}:
        return
    if not _FROM_A_CONTAINER.fullmatch(host):
        raise Refusal("the Host header is not this machine's; use 127.0.0.1", status=403)
    if not (key and _has_key(request, key)):
        message = "a container needs the key; start the server with --api-key, and send that"
        raise Refusal(message, status=403)


def check_key(request: Request, key: str | None) -> None:
    if key and not _has_key(request, key):
        message = "the API key is missing or wrong; send Authorization: Bearer KEY"
        raise Refusal(message, code="invalid_api_key", status=401)


def _has_key(request: Request, key: str) -> bool:
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    given = [request.headers.get("x-api-key", ""), bearer if scheme.lower() == "bearer" else ""]
    return any(compare_digest(x.encode("latin-1"), key.encode(errors="replace")) for x in given)


def open_to(app: ASGIApp, origins: Collection[str]) -> ASGIApp:
    """Allow these origins through CORS. With no origins, a browser lets no page send JSON."""
    if not origins:
        return app
    return CORSMiddleware(app, list(origins), ["GET", "POST"], ["*"], allow_private_network=True)
