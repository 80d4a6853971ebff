"""Move a prompt from one model's chat template to another's, which helps a draft model guess."""

from collections.abc import Sequence

from prompt_lookup.chat.tokenizer import Tokenizer
from prompt_lookup.core.errors import InputError
from prompt_lookup.core.target import common_prefix

_PROBE = "PROBE"  # a dummy message, for finding what a template puts around each message


def retemplated(ids: Sequence[int], source: Tokenizer, to: Tokenizer) -> tuple[list[int], bytes]:
    """Return the conversation in `to`'s template, and the text of the reply that has been begun.

    A raw prompt, or one that either template cannot express, is returned whole as that text.
    """
    text = _spelled(ids, source)
    try:
        opening, to_assistant, to_user = _separators(source)
        *exchanges, reply = text.removeprefix(opening).split(to_assistant)
        messages = []
        for i, exchange in enumerate(exchanges):
            before, _, question = exchange.rpartition(to_user)
            if i or before:
                messages.append(("assistant" if i else "system", before))
            messages.append(("user", question))
        if messages:
            turns = [
                {"role": role, "content": content.decode(errors="ignore").strip()}
                for role, content in messages
            ]
            return to.encode_chat(turns), reply.lstrip(b" ")
    except (InputError, ValueError):
        pass
    return to.encode(""), b"".join(source.token_bytes.get(token, b"") for token in ids)


def _spelled(ids: Sequence[int], tokenizer: Tokenizer) -> bytes:
    return b"".join(map(tokenizer.spelling, ids))


def _separators(tokenizer: Tokenizer) -> tuple[bytes, bytes, bytes]:
    """Return the text that opens a prompt, the text before each reply, and the text after one."""
    text = _spelled(tokenizer.encode_chat([_PROBE] * 3), tokenizer)
    opening, to_assistant, to_user, ending = text.split(_PROBE.encode())
    # The last reply may be opened differently from earlier ones, for example with "<think>".
    shared = common_prefix(to_assistant, ending)
    return opening, ending[:shared].lstrip(), to_user.lstrip()
