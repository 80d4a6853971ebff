"""The server's address and key."""

import os
import socket
from ipaddress import ip_address

from prompt_lookup.cli.settings import KEY_VARIABLE, ServeSettings
from prompt_lookup.core.errors import InputError, require


def api_key(args: ServeSettings) -> str | None:
    return args.api_key or os.environ.get(KEY_VARIABLE)


def listen(args: ServeSettings) -> socket.socket:
    """Bind the port now, so that an error is reported before the model loads."""
    require("--serve", "server", "starlette", "uvicorn", "pydantic", "llguidance")
    if args.api_key is not None and not args.api_key.strip():
        raise InputError("--api-key is empty; give it a long random text")
    if "*" in args.allowed_origins and not api_key(args):
        raise InputError(
            f"--allowed-origins '*' lets any web page in; set --api-key or {KEY_VARIABLE}"
        )
    host = args.host or ServeSettings.host
    try:
        found = socket.getaddrinfo(host.strip("[]"), args.port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        if not (api_key(args) or ip_address(address[0]).is_loopback):
            raise InputError(f"other machines can reach {host}; set --api-key or {KEY_VARIABLE}")
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise InputError(
            f"cannot listen on {host}:{args.port} ({cause}); choose another --host or --port"
        ) from error
