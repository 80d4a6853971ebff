"""The steps of main.py, for a chat or an edit, which repeats them for each reply."""

from prompt_lookup.cli import from_flags
from prompt_lookup.cli.inputs import Inputs, load_model
from prompt_lookup.cli.results import print_results
from prompt_lookup.cli.screen import Screen
from prompt_lookup.cli.settings import ReplySettings
from prompt_lookup.engine.building import build_request
from prompt_lookup.engine.query import Query
from prompt_lookup.engine.reply import Reply
from prompt_lookup.engine.request import Request
from prompt_lookup.extensions.decoder import ExtendedDecoder


class Session:
    """A model and one decoder for several replies, so that each prefills only its new text."""

    def __init__(self, args: ReplySettings, given: Inputs) -> None:
        self.model, self.tokenizer = load_model(args)
        self._args = args
        drafter = from_flags.drafter(args, given, self.model, self.tokenizer)
        self._decoder = ExtendedDecoder(self.model, drafter)
        self._decoder.last_cache = from_flags.prompt_cache(args, self.model)

    def request(self, query: Query) -> Request:
        return build_request(query, self.model, self.tokenizer)

    def answer(self, request: Request) -> Reply:
        """Decode and print the reply to a request."""
        decoder = self._decoder
        decoder.sampler = request.sampler
        decoder.grammar = request.grammar
        decoder.last_cache.checkpoints = request.checkpoints
        with Screen(self._args, self.model, self.tokenizer, request) as screen:
            for step in decoder.steps(request.prompt_ids, request.max_tokens, screen.on_wait):
                screen.show(step)
                if screen.reply.stop_string:
                    break
        print_results(self._args, self.model, self.tokenizer, screen.reply)
        return screen.reply
