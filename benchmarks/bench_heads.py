"""What each value head explains of three rewards, on the demo's sentences."""

from collections import defaultdict

import lmcredit as lc
from benchmarks.timing import print_table
from lmcredit.credit import demo

SEEDS = (0, 1, 2)


def signed(texts: list[str]) -> list[float]:
    """3 for a praise word, less 0.2 a word."""
    pairs = zip(demo.praise(texts), texts, strict=True)
    return [3 * praised - 0.2 * len(text.split()) for praised, text in pairs]


if __name__ == "__main__":
    model = lc.ActorCritic.from_pretrained("distilbert/distilgpt2")
    sentiment = lc.classifier_reward("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    rewards = {"praise words": demo.praise, "SST-2": sentiment, "signed": signed}
    results: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for seed in SEEDS:
        episodes = demo.sample_sentences(model, 2000, 24, seed)
        for name, reward in rewards.items():
            paid = lc.token_rewards(episodes, reward, on_truncation="bootstrap")
            for kind in ("linear", "pooled"):
                fit, held_out = demo.fit_and_test(model, kind, episodes, paid, seed)
                results[f"Explained variance, {name}"][kind].append(fit.explained_variance)
                if reward is demo.praise:
                    hits = demo.praise_on_top(held_out)
                    results["A praise word on top at λ=0"][kind].append(sum(hits) / len(hits))
    print_table(
        f"Value heads on held-out episodes, seeds {SEEDS}",
        ["", "linear", "pooled"],
        (
            [name, *(", ".join(f"{x:.2f}" for x in by_seed) for by_seed in by_head.values())]
            for name, by_head in results.items()
        ),
    )
