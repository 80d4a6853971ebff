"""The response formats of OpenAI's /v1/chat/completions and /v1/completions."""

import time
from collections.abc import AsyncIterator
from itertools import accumulate
from uuid import uuid4

from prompt_lookup.chat.replies.events import Arguments, Call, End, Event, Text, Thought
from prompt_lookup.engine.logprobs import Scored
from prompt_lookup.server.answer import Answer, Choice, Logprobs, server_sent, whole_choices
from prompt_lookup.server.bodies import Body, ChatBody, Json, Refusal, TextBody, read_body
from prompt_lookup.server.exchange import Exchange


class Chat(Exchange):
    kind: type[Body] = ChatBody
    prefix = "chatcmpl"
    whole_name = "chat.completion"
    chunk_name = "chat.completion.chunk"

    def __init__(self, body: bytes, model: str) -> None:
        self.request = read_body(self.kind, body)
        self._head = {"id": f"{self.prefix}-{uuid4().hex}", "created": int(time.time())}
        self._head["model"] = model
        self._calls = [0] * (self.request.n or 1)

    async def whole(self, answer: Answer) -> Json:
        has_scores = answer.plan.request.logprobs is not None
        choices = []
        for i, message in enumerate(await whole_choices(answer)):
            choice = {"index": i, **self._said(message), "finish_reason": message.end.reason}
            choice["logprobs"] = self._scores(i, message.logprobs) if has_scores else None
            choices.append(choice)
        usage = await _usage(answer)
        return self._head | {"object": self.whole_name, "choices": choices, "usage": usage}

    async def stream(self, answer: Answer) -> AsyncIterator[str]:
        counts = self.request.stream_options and self.request.stream_options.include_usage
        head = self._head | {"object": self.chunk_name} | ({"usage": None} if counts else {})

        def chunk(i: int, said: Json, **more: object) -> str:
            choice = {"index": i, **said, "logprobs": None, "finish_reason": None} | more
            return server_sent(head | {"choices": [choice]})

        try:
            for i in range(answer.plan.n if self.kind is ChatBody else 0):
                yield chunk(i, {"delta": {"role": "assistant", "content": ""}})
            async for i, event in answer.events():
                if isinstance(event, Logprobs):
                    yield chunk(i, self._delta(i, event), logprobs=self._scores(i, event.tokens))
                else:
                    reason = event.reason if isinstance(event, End) else None
                    yield chunk(i, self._delta(i, event), finish_reason=reason)
            if counts:
                yield server_sent(head | {"choices": [], "usage": await _usage(answer)})
        except Refusal as refusal:
            yield server_sent(refusal.body)
        yield "data: [DONE]\n\n"

    def _said(self, message: Choice) -> Json:
        def joined(kind: type) -> str:
            return "".join(block.text for block in message.blocks if isinstance(block.start, kind))

        said: Json = {"role": "assistant", "content": joined(Text)}
        if thought := joined(Thought):
            said["reasoning_content"] = thought
        if calls := [_call(b.start, b.text) for b in message.blocks if isinstance(b.start, Call)]:
            said |= {"tool_calls": calls, "content": said["content"] or None}
        return {"message": said}

    def _delta(self, i: int, event: Event | Logprobs) -> Json:
        if isinstance(event, Text | Thought):
            key = "content" if isinstance(event, Text) else "reasoning_content"
            return {"delta": {key: event.text}}
        if isinstance(event, Call):
            self._calls[i] += 1
            return {"delta": {"tool_calls": [{"index": self._calls[i] - 1, **_call(event, "")}]}}
        if isinstance(event, Arguments):
            more = {"index": self._calls[i] - 1, "function": {"arguments": event.text}}
            return {"delta": {"tool_calls": [more]}}
        return {"delta": {}}

    def _scores(self, i: int, tokens: list[Scored]) -> Json:
        return {"content": [token.record() for token in tokens], "refusal": None}


class Completions(Chat):
    request: TextBody
    kind = TextBody
    prefix = "cmpl"
    whole_name = "text_completion"
    chunk_name = "text_completion"

    def __init__(self, body: bytes, model: str) -> None:
        super().__init__(body, model)
        prompt = self.request.prompt
        self._offsets = [len(prompt) if isinstance(prompt, str) else 0] * len(self._calls)

    def _said(self, message: Choice) -> Json:
        return {"text": "".join(block.text for block in message.blocks)}

    def _delta(self, i: int, event: Event | Logprobs) -> Json:
        return {"text": event.text if isinstance(event, Text) else ""}

    def _scores(self, i: int, tokens: list[Scored]) -> Json:
        # A character is counted at its first byte, since a token may hold only a part of one.
        lengths = (sum(byte & 0xC0 != 0x80 for byte in token.spelling) for token in tokens)
        *offsets, self._offsets[i] = accumulate(lengths, initial=self._offsets[i])
        return {
            "tokens": [token.name for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [
                {x.name: x.logprob for x in [*token.rivals, token]} for token in tokens
            ],
            "text_offset": offsets,
        }


def _call(call: Call, arguments: str) -> Json:
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": arguments},
    }


async def _usage(answer: Answer) -> Json:
    predicted = answer.plan.n * len(answer.plan.request.prediction)
    accepted = await answer.accepted_prediction()
    return {
        "prompt_tokens": answer.prompt_tokens,
        "completion_tokens": answer.written_tokens,
        "total_tokens": answer.prompt_tokens + answer.written_tokens,
        "prompt_tokens_details": {"cached_tokens": answer.cached_tokens},
        "completion_tokens_details": {
            "accepted_prediction_tokens": accepted,
            "rejected_prediction_tokens": predicted - accepted,
        },
    }
