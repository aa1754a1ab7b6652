"""One request to the completions endpoint of vLLM, SGLang or llama.cpp, and what it answers."""

import json
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, NamedTuple
from urllib.parse import urlsplit

# Whatever a request leaves out, a server fills in from its own defaults or the checkpoint's. Each
# ignores the fields of the others.
PLAIN = {
    "n": 1,
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": -1,
    "min_p": 0.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "ignore_eos": False,
    "logprobs": 1,
    # vLLM and SGLang
    "repetition_penalty": 1.0,
    "min_tokens": 0,
    "return_token_ids": True,
    "return_tokens_as_token_ids": True,
    # llama.cpp. Naming the samplers drops its others, and applies these in transformers' order.
    "samplers": ["temperature", "top_k", "top_p"],
    "dynatemp_range": 0.0,
    "mirostat": 0,
    "n_cache_reuse": 0,  # it would reuse keys that were computed after other text
    "post_sampling_probs": True,
    # Its own parser fails the whole request on bytes that are no UTF-8. This one reads nothing.
    "chat_parser": json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0}),
}
TIMEOUT = 600.0  # seconds for one request
_TRANSIENT = (408, 429, 500, 502, 503, 504)


class Draw(NamedTuple):
    """What the server says of one sampled token."""

    logprob: float
    top: dict[Any, float]  # the likeliest tokens' log-probs; llama.cpp's keys are ids


class Reply(NamedTuple):
    ids: list[int]
    draws: list[Draw | None]  # None where llama.cpp said nothing of a token
    stopped: bool  # by the server's choice, not by `max_tokens`
    text: str


class Connection:
    """Retries what may pass for `patience` seconds, and keeps the key out of every error."""

    def __init__(self, url: str, api_key: str | None, concurrency: int, patience: float) -> None:
        try:
            import openai
        except ImportError:
            raise ImportError('a Server needs the extra: pip install ".[server]"') from None
        parts = urlsplit(url)
        if "@" in parts.netloc or parts.query:
            raise ValueError("the URL holds a login or a query; pass a key as api_key")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("the URL must look like http://127.0.0.1:8000/v1")
        self._key = (api_key or os.environ.get("LMCREDIT_API_KEY", "")).strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise ValueError("api_key holds a character that cannot be sent in a header")
        self.url = url.rstrip("/") + ("" if parts.path.strip("/") else "/v1")
        self.model, self._concurrency, self._patience = "", concurrency, patience
        self._reached = False  # until then, silence means a wrong address
        self._answers_as: list[str | None] = []
        # Given no key, the client would send the user's OPENAI_API_KEY to this server.
        self._client = openai.OpenAI(
            base_url=self.url, api_key=self._key or "none", max_retries=1, timeout=TIMEOUT
        )
        self._errors = openai.APIConnectionError, openai.APIStatusError
        self._worker = threading.local()

    def run(
        self, work: Callable[[int], Any], count: int, notify: Callable[[int], Any] | None = None
    ) -> None:
        """`work(0)` to `work(count - 1)` on threads. The first failure ends the others' retries."""
        abandoned = threading.Event()

        def task(number: int) -> int:
            self._worker.abandoned = abandoned
            work(number)
            return number

        with ThreadPoolExecutor(self._concurrency) as pool:
            try:
                for future in as_completed([pool.submit(task, n) for n in range(count)]):
                    number = future.result()
                    if notify:
                        notify(number)
            finally:
                abandoned.set()
                pool.shutdown(cancel_futures=True)

    def send(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        abandoned = getattr(self._worker, "abandoned", None) or threading.Event()
        deadline, pause = None, 0.5
        while not abandoned.is_set():
            try:
                if body is None:
                    answer = self._client.get(path, cast_to=object)
                else:
                    answer = self._client.post(path, cast_to=object, body=body)
            except self._errors as error:
                status, said = getattr(error, "status_code", None), f"{error.__cause__ or error}"
            else:
                if not isinstance(answer, dict):
                    raise ValueError(f"{self.url} answers with no JSON; is the URL right?")
                self._reached = True
                return answer
            # Out here the client's error, which holds the request's headers, is no longer attached.
            message = f"{self.url}: {self.quote(said)}"
            if status not in (None, *_TRANSIENT):
                raise (PermissionError if status in (401, 403) else ValueError)(message)
            if deadline is None:
                deadline = time.monotonic() + (self._patience if status or self._reached else 0)
            if time.monotonic() >= deadline:
                raise ConnectionError(message)
            if pause == 4:
                logging.getLogger(__name__).warning("still trying %s", message)
            abandoned.wait(min(pause, 15, deadline - time.monotonic()))
            pause *= 2
        raise ConnectionError("the call was abandoned")

    def quote(self, said: object) -> str:
        """The server's words, fit for a message. Some servers repeat the key that they refuse."""
        text = str(said)
        for form in (self._key, repr(self._key)[1:-1]) if self._key else ():
            text = text.replace(form, "[api_key]")
        return repr(text[:400])

    def complete(self, prompt: Sequence[int], max_tokens: int, **settings: Any) -> Reply:
        body = self._body(prompt, max_tokens, **settings)
        choice, usage = self._choose(body)
        logprobs, stopped = choice.get("logprobs") or {}, choice["finish_reason"] == "stop"
        if ids := choice.get("token_ids"):
            pairs = zip(logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True)
            draws = [None if logprob is None else Draw(logprob, top) for logprob, top in pairs]
            if len(draws) != len(ids):
                raise ValueError(f"{self.url} gave {len(draws)} log-probs for {len(ids)} tokens")
            return Reply(ids, draws, stopped, choice["text"])
        if "token_logprobs" in logprobs:
            raise ValueError(f"{self.url} returns no token ids, and text cannot be turned back")

        entries, text = logprobs.get("content", []), choice["text"]
        ids = [entry["id"] for entry in entries]
        if len(ids) != usage["completion_tokens"]:
            # llama.cpp leaves out a token that ends inside a character. Its own endpoint has all
            # the ids, and the same seed draws them again.
            path = self.url.removesuffix("/v1") + "/completion"
            own = self.send(path, body | {"return_tokens": True})
            ids, entries = own["tokens"], own.get("completion_probabilities", [])
            stopped, text = own["stop_type"] == "eos", own["content"]
        return Reply(ids, _align(ids, entries), stopped, text)

    def echo(self, ids: Sequence[int]) -> list[float]:
        """The log-probs of `ids[1:]` at temperature 1, from vLLM or SGLang."""
        choice, _ = self._choose(self._body(ids, 1, echo=True))
        logprobs = choice["logprobs"]["token_logprobs"]
        if len(logprobs) <= len(ids):
            raise ValueError(f"{self.url} does not score a given text")
        return logprobs[1 : len(ids)]

    def _body(self, prompt: Sequence[int], max_tokens: int, **settings: Any) -> dict[str, Any]:
        return (
            PLAIN | settings | {"model": self.model, "prompt": [*prompt], "max_tokens": max_tokens}
        )

    def _choose(self, body: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        answer = self.send("completions", body)
        choice, usage = answer["choices"][0], answer["usage"]
        self._answers_as = self._answers_as or [answer.get("model")]
        if [answer.get("model")] != self._answers_as:
            raise ValueError(f"{self.url} now serves another model: {self.quote(answer['model'])}")
        if usage["prompt_tokens"] != len(body["prompt"]):
            raise ValueError(
                f"{self.url} read {usage['prompt_tokens']} tokens of a prompt of"
                f" {len(body['prompt'])}: it cuts prompts, or adds to them"
            )
        if choice["finish_reason"] not in ("stop", "length"):
            raise ConnectionError(f"{self.url} broke off: {self.quote(choice['finish_reason'])}")
        if not 0 < (count := usage["completion_tokens"]) <= body["max_tokens"]:
            raise ValueError(f"{self.url} wrote {count} tokens when asked for {body['max_tokens']}")
        return choice, usage


def _align(ids: list[int], entries: list[dict[str, Any]]) -> list[Draw | None]:
    """Entries for some of `ids`, in order. One that could belong to two tokens is given to none."""

    def match(places: range, wanted: list[dict[str, Any]]) -> list[int]:
        remaining = iter(places)
        return [next(at for at in remaining if ids[at] == entry["id"]) for entry in wanted]

    places = range(len(ids))
    earliest, latest = match(places, entries), match(places[::-1], entries[::-1])[::-1]
    draws: list[Draw | None] = [None] * len(ids)
    for entry, first, last in zip(entries, earliest, latest, strict=True):
        # A token from a speculative draft has no rivals listed, and a made-up probability of 1.
        if first == last and (top := entry.get("top_probs") or entry.get("top_logprobs")):
            draws[first] = Draw(_logprob(entry), {rival["id"]: _logprob(rival) for rival in top})
    return draws


def _logprob(entry: dict[str, Any]) -> float:
    return entry["logprob"] if "logprob" in entry else math.log(max(entry["prob"], 1e-45))
