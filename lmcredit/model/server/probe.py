"""A few requests that find what a server's log-probs mean, or why it would give wrong credit."""

import math
from typing import Any, NamedTuple

from lmcredit.model.server.protocol import Connection, Draw, Reply

# Nothing follows these words for certain, so a filter has a long tail to cut.
PROMPT = "Some random words: pebble seven orchard quietly blue"
LISTED = 20  # as many rivals as vLLM lists by default
FORCE = 100.0  # the largest `logit_bias` that vLLM applies


class Findings(NamedTuple):
    tempered: bool  # its log-probs come after the temperature
    filtered: bool  # and after top-k and top-p
    lists_ids: bool  # it lists any number of rivals by id, as llama.cpp does
    plain_token: int  # one that is whole characters
    fingerprint: list[float]


def choose_model(connection: Connection, name: str | None) -> tuple[str, float]:
    """The name to ask for, and the context's length; inf if the server does not say."""
    cards = {card["id"]: card for card in connection.send("models")["data"]}
    if name is None and len(cards) == 1:
        (name,) = cards
    if name is None or name not in cards:
        raise ValueError(f"model is {name!r}; {connection.url} has {connection.quote(list(cards))}")
    card = cards[name]
    return name, card.get("max_model_len") or (card.get("meta") or {}).get("n_ctx") or math.inf


def probe(connection: Connection, tokenizer: Any) -> Findings:
    prompt = tokenizer(PROMPT)["input_ids"]
    plain_token = _check_vocabulary(connection, tokenizer, prompt)

    def draw(seed: int, length: int = 16, **settings: Any) -> Reply:
        return connection.complete(prompt, length, seed=seed, logprobs=LISTED, **settings)

    def first_listed(**settings: Any) -> list[float]:
        draws = (draw(seed, 1, **settings).draws[0] for seed in range(64))
        return _ranked(next(filter(None, draws)))

    by_seed: dict[int, Reply] = {}
    connection.run(lambda seed: by_seed.update({seed: draw(seed, post_sampling_probs=False)}), 16)
    replies = list(by_seed.values())
    draws = [entry for reply in replies for entry in reply.draws if entry]
    _check_draws(connection.url, replies, draws)

    plain, cooled, few = first_listed(), first_listed(temperature=0.5), first_listed(top_k=10)
    rank = min(len(plain), len(cooled)) // 2
    return Findings(
        tempered=cooled[0] - cooled[rank] > 1.5 * (plain[0] - plain[rank]),
        filtered=len(few) <= 10 or few[-1] < plain[-1] - 10,
        lists_ids=isinstance(next(iter(draws[0].top)), int),
        plain_token=plain_token,
        fingerprint=plain[:5],
    )


def _check_vocabulary(connection: Connection, tokenizer: Any, prompt: list[int]) -> int:
    """Force two tokens, one from late in the vocabulary, and see what the server calls them."""

    def is_plain(token: int) -> bool:
        text = tokenizer.decode([token], skip_special_tokens=True).strip()
        return text.isascii() and text.isalpha()

    late = next(filter(is_plain, reversed(range(len(tokenizer)))))
    for token in (next(filter(is_plain, prompt)), late):
        reply = connection.complete(prompt, 1, seed=0, logit_bias={str(token): FORCE})
        if reply.ids != [token]:
            raise ValueError(
                f"{connection.url} would not write token {token}: it ignores logit_bias, which"
                " forks need, or its vocabulary is not the tokenizer's"
            )
        if reply.text.strip() != (ours := tokenizer.decode([token]).strip()):
            raise ValueError(
                f"token {token} is {connection.quote(reply.text)} to {connection.url}, and"
                f" {ours!r} to the tokenizer; give the served model's own tokenizer"
            )
    return late


def _check_draws(url: str, replies: list[Reply], draws: list[Draw]) -> None:
    """Tokens must turn up as often as their log-probs say."""
    if not draws or any(sum(map(math.exp, _ranked(draw))) > 1.05 for draw in draws):
        raise ValueError(f"{url} returns no log-probs, or logits in their place")
    if all(reply.ids == replies[0].ids for reply in replies):
        raise ValueError(f"{url} wrote the same text for every seed: it is greedy, or caches")
    for rank in (2, LISTED):
        count = expected = variance = 0.0
        for draw in draws:
            ranked = _ranked(draw)[:rank]  # strictly above the last of these, so no tie is split
            chance = min(1.0, sum(math.exp(logprob) for logprob in ranked if logprob > ranked[-1]))
            count += draw.logprob > ranked[-1]
            expected, variance = expected + chance, variance + chance * (1 - chance)
        if abs(count - expected) > 4 * math.sqrt(variance) + 3:
            raise ValueError(
                f"{url} does not sample from its own log-probs: {count:.0f} of {len(draws)} tokens"
                f" were in the top {rank - 1}, where {expected:.0f} should be. It filters, or sets"
                " a temperature, whatever a request says"
            )


def _ranked(draw: Draw) -> list[float]:
    return sorted(draw.top.values(), reverse=True)
