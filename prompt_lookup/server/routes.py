"""The routes that generate replies, and how each parses its request.

A batch uses them without HTTP.
"""

from prompt_lookup.server.chat_api import Chat, Completions
from prompt_lookup.server.exchange import Exchange
from prompt_lookup.server.infill_api import Fim, Infill
from prompt_lookup.server.messages_api import Messages
from prompt_lookup.server.planner import Planner
from prompt_lookup.server.responses_api import Responses

ROUTES: dict[str, type[Exchange]] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Completions,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
    "/v1/fim/completions": Fim,
    "/infill": Infill,
}


def read_request(protocol: type[Exchange], body: bytes, planner: Planner, name: str) -> Exchange:
    """Parse a request for the protocol. `name` is the model's name, for the response."""
    exchange = protocol(planner.readable(body), name)
    if protocol is Responses and exchange.request.max_tokens is None:
        # This protocol's clients send no limit, and retry a reply that was cut.
        exchange.request.max_tokens = planner.defaults.max_tokens or planner.context
    return exchange
