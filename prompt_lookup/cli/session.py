"""The steps of main.py, for a chat or an edit, which takes them again and again."""

from collections.abc import Mapping, Sequence

from prompt_lookup.chat.prompts import Prompt, chat_prompt
from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.cli import from_flags
from prompt_lookup.cli.inputs import Inputs
from prompt_lookup.cli.results import print_results
from prompt_lookup.cli.screen import Screen
from prompt_lookup.cli.settings import Settings
from prompt_lookup.core.runner import Runner
from prompt_lookup.engine.reply import Reply
from prompt_lookup.extensions.decoder import ExtendedDecoder


class Session:
    """All replies have one decoder, so each prefills only what is new in its prompt."""

    def __init__(self, args: Settings, given: Inputs, model: Runner, tokenizer: Tokenizer) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self._args = args
        self._given = given
        drafter = from_flags.drafter(args, given, model, tokenizer)
        self._decoder = ExtendedDecoder(model, drafter)
        self._decoder.last_cache = from_flags.prompt_cache(args, model)

    def prompt(self, turns: Sequence[str | Mapping[str, object]], prefix: str = "") -> Prompt:
        """`prefix` begins the reply."""
        args = self._args
        return chat_prompt(
            self.model,
            self.tokenizer,
            turns,
            args.system,
            prefix=prefix,
            options=args.template_options,
        )

    def answer(self, args: Settings, prompt: Prompt) -> Reply:
        """`args` may have other sampling and limits for each reply."""
        request = from_flags.request(args, self._given, self.model, self.tokenizer, prompt)
        decoder = self._decoder
        decoder.sampler = request.sampler
        decoder.grammar = request.grammar
        decoder.last_cache.checkpoints = request.checkpoints
        with Screen(args, self.model, self.tokenizer, request) as screen:
            for step in decoder.steps(prompt.ids, request.max_tokens, screen.on_wait):
                screen.show(step)
                if screen.reply.stop_string:
                    break
        print_results(args, self.model, self.tokenizer, screen.reply)
        return screen.reply
