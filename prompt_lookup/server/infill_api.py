"""Code completion for editors: llama.cpp's /infill, and /v1/fim/completions for Continue."""

from collections.abc import AsyncIterator
from time import monotonic

from prompt_lookup.chat.replies.events import End, Event, Text
from prompt_lookup.engine.reply import Reply
from prompt_lookup.server.answer import Answer, Choice, Logprobs, server_sent
from prompt_lookup.server.bodies import InfillBody, Json, Refusal, read_body
from prompt_lookup.server.chat_api import Completions
from prompt_lookup.server.exchange import Exchange


class Fim(Completions):
    """A completion request whose response has both formats, since some clients expect a chat's."""

    def __init__(self, body: bytes, model: str) -> None:
        super().__init__(body, model)
        self.request.fills_in = True

    def _said(self, message: Choice) -> Json:
        said = super()._said(message)
        return said | {"message": {"role": "assistant", "content": said["text"]}}

    def _delta(self, i: int, event: Event | Logprobs) -> Json:
        said = super()._delta(i, event)
        return said | {"delta": {"content": said["text"]}}


class Infill(Exchange):
    request: InfillBody

    def __init__(self, body: bytes, model: str) -> None:
        self.request = asked = read_body(InfillBody, body)
        if asked.logprobs or asked.top_logprobs:
            raise Refusal("logprobs: this route has none; use /v1/completions", "logprobs")
        asked.n = asked.n_cmpl or asked.n
        if asked.n_predict is not None and asked.n_predict >= 0:
            asked.max_tokens = max(asked.n_predict, 1)
        self._model = model

    async def whole(self, answer: Answer) -> Json | list[Json]:
        texts = [""] * answer.plan.n
        async for i, text in self._texts(answer):
            texts[i] += text
        results = [self._result(answer, i, text) for i, text in enumerate(texts)]
        return results if len(results) > 1 else results[0]

    async def stream(self, answer: Answer) -> AsyncIterator[str]:
        try:
            async for i, text in self._texts(answer):
                yield server_sent({"index": i, "content": text, "stop": False})
            for i in range(answer.plan.n):
                yield server_sent(self._result(answer, i, ""))
        except Refusal as refusal:
            yield server_sent(refusal.body)

    async def _texts(self, answer: Answer) -> AsyncIterator[tuple[int, str]]:
        """Yield the suggestions.

        Each ends before a line that leaves the block or begins after the time limit.
        """
        asked = self.request
        began = 0.0
        # the indentation of a line that has just begun
        indents: dict[int, str | None] = dict.fromkeys(range(answer.plan.n))
        async for i, event in answer.events():
            began = began or monotonic()
            is_late = 0 < (asked.t_max_predict_ms or 0) < 1000 * (monotonic() - began)
            ready = ""
            has_ended = isinstance(event, End)
            for character in event.text if isinstance(event, Text) and i in indents else "":
                indent = indents[i]
                if indent is not None and character in " \t":
                    indents[i] = indent + character
                    continue
                begins_line = indent is not None and character not in "\r\n"
                if begins_line and (is_late or len(indent or "") < (asked.n_indent or 0)):
                    has_ended = answer.replies[i].cancelled = True
                    break
                ready += (indent or "") + character
                indents[i] = "" if character == "\n" else None
            if isinstance(event, End):
                ready += indents.get(i) or ""
            if ready:
                yield i, ready
            if has_ended:
                indents.pop(i, None)
            if not indents:
                return

    def _result(self, answer: Answer, i: int, text: str) -> Json:
        reply = answer.replies[i]
        kind = "word" if reply.stop_string else "eos" if reply.finish_reason == "stop" else "limit"
        result: Json = {"index": i, "content": text, "model": self._model, "stop": True}
        result |= {"stop_type": kind, "stopping_word": reply.stop_string or ""}
        result |= {"truncated": answer.plan.is_truncated, "timings": _timings(reply)}
        result |= {"tokens_evaluated": answer.prompt_tokens, "tokens_predicted": len(reply.tokens)}
        result["tokens_cached"] = answer.prompt_tokens + len(reply.tokens)
        result["generation_settings"] = {"n_ctx": answer.plan.context}
        if not (wanted := self.request.response_fields):
            return result
        inner = ("timings", "generation_settings")
        flat = result | {f"{name}/{key}": x for name in inner for key, x in result[name].items()}
        return {field: flat[field] for field in wanted if field in flat}


def _timings(reply: Reply) -> Json:
    timings: Json = {"cache_n": reply.cached_tokens}
    for name, n, seconds in (
        ("prompt", len(reply.prompt_ids) - reply.cached_tokens, reply.prefill_seconds),
        ("predicted", len(reply.tokens), reply.decode_seconds),
    ):
        timings |= {f"{name}_n": n, f"{name}_ms": 1000 * seconds}
        timings[f"{name}_per_token_ms"] = 1000 * seconds / max(n, 1)
        timings[f"{name}_per_second"] = n / seconds if seconds else 0.0
    return timings
