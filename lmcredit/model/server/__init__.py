"""A model behind an OpenAI-style completions server, as a sampler."""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm.auto import tqdm
from transformers import AutoTokenizer

from lmcredit.episodes.prompts import Prompt, require_fit
from lmcredit.episodes.record import Columns, Episodes, Sampling
from lmcredit.estimators import checks
from lmcredit.model.drawing import filters
from lmcredit.model.forking import Continuations, Fork, Odds, Rule, require_forks_fit
from lmcredit.model.request import Request, end_tokens
from lmcredit.model.server.journal import Journal
from lmcredit.model.server.probe import choose_model, probe
from lmcredit.model.server.protocol import Connection
from lmcredit.model.server.sampling import Sampler, settings_of


class Job(NamedTuple):
    key: list[Any]  # all that the result depends on, as JSON
    compute: Callable[[], Any]


class Server:
    """vLLM, SGLang or llama.cpp at `url`, in place of an `ActorCritic` in `sample` and `explain`.

    `tokenizer` is the served model's, or its name; `model` is needed if the server has several.
    A server that is busy or down is tried for `patience` seconds. With a `journal` file, a call
    that is repeated with the same seed asks only for what had not finished.
    """

    stratifies_forks = False

    def __init__(
        self,
        url: str,
        tokenizer: Any,
        *,
        model: str | None = None,
        api_key: str | None = None,
        journal: str | Path | None = None,
        concurrency: int = 32,
        patience: float = 600.0,
    ) -> None:
        checks.check_count("concurrency", concurrency)
        checks.check_number("patience", patience, low=0)
        self._connection = connection = Connection(url, api_key, concurrency, patience)
        if isinstance(tokenizer, str | Path):
            tokenizer = AutoTokenizer.from_pretrained(tokenizer)
        self.tokenizer, self.vocabulary_size = tokenizer, len(tokenizer)
        try:
            connection.model, self.context_length = choose_model(connection, model)
            found = probe(connection, tokenizer)
        except (LookupError, StopIteration) as error:
            raise ValueError(
                f"{connection.url} does not answer as vLLM, SGLang or llama.cpp would: {error!r}"
            ) from error
        self._sampler = Sampler(connection, found, frozenset(tokenizer.added_tokens_decoder))
        self._journal = None
        if journal is not None:
            self._journal = Journal(journal, connection.model, found.fingerprint)

    def __repr__(self) -> str:
        return f"Server({self._connection.url!r}, model={self._connection.model!r})"

    def stop_ids(self, more: Iterable[int] | int | None = None) -> set[int]:
        """The tokenizer's end token, and `more`. The server may know further ones."""
        return end_tokens(more, self.vocabulary_size, self.tokenizer)

    def sample(
        self,
        prompts: Prompt | Sequence[Prompt],
        max_new_tokens: int = 40,
        samples_per_prompt: int = 8,
        temperature: float = 1.0,
        stop_token_ids: Iterable[int] | None = None,
        seed: int | None = None,
        *,
        columns: Columns | None = None,
        top_p: float = 1.0,
        top_k: int = 0,
        stop: str | Iterable[str] | None = None,
        tools: Sequence[Any] | None = None,
        progress: bool = True,
    ) -> Episodes:
        """As `ActorCritic.sample`, without values. Under a filter `logprobs` is None.

        If the call fails, the rows that had finished are the error's `episodes`.
        """
        options: dict[str, Any] = {"top_p": top_p, "top_k": top_k, "stop": stop, "tools": tools}
        options |= {"temperature": temperature, "stop_token_ids": stop_token_ids}
        request = Request.checked(
            self, prompts, max_new_tokens, samples_per_prompt, columns=columns, **options
        )
        generator = None if seed is None else torch.Generator().manual_seed(operator.index(seed))
        jobs = self._continuations(request.forks, request.rule, generator, scored=True)
        done: dict[int, Any] = {}
        bar = tqdm(
            total=len(jobs), desc="sampling", unit="row", leave=False, delay=1, disable=not progress
        )
        try:
            with bar:
                self._run(jobs, done, lambda _: bar.update())
        except BaseException as error:
            if finished := dict(done):
                vars(error)["episodes"] = self._episodes(request, finished)[sorted(finished)]
                error.add_note(f"{len(finished)} finished rows are in this error's `episodes`")
            raise
        return self._episodes(request, done)

    def _episodes(self, request: Request, done: dict[int, Any]) -> Episodes:
        rows = [done.get(row, ([], True, [])) for row in range(len(request.forks))]
        completions, truncated, logprobs = zip(*rows, strict=True)
        episodes = Episodes.from_ids(
            [fork.context for fork in request.forks],
            completions,
            self.tokenizer,
            truncated=truncated,
            sampling_logprobs=logprobs,
        )
        sampling = request.rule.sampling
        ends = {ids[-1] for ids, cut, _ in rows if not cut} & self._sampler.special
        drawn = episodes.sampling_logprobs
        return dataclasses.replace(
            request.labelled(episodes),
            logprobs=None if drawn is None or filters(sampling) else drawn.clone(),
            sampling=sampling._replace(stop_token_ids=sampling.stop_token_ids | ends),
        )

    def sample_forks(
        self,
        forks: Sequence[Fork],
        temperature: float,
        sampling: Sampling,
        stop_ids: Iterable[int] = (),
        generator: torch.Generator | None = None,
        *,
        on_finish: Callable[[int, int], object] | None = None,
    ) -> Continuations:
        """As `ActorCritic.sample_forks`, with independent draws."""
        checks.check_positive("temperature", temperature)
        require_forks_fit(forks, self.context_length, self.vocabulary_size)
        stops = frozenset(self.stop_ids({*stop_ids, *sampling.stop_token_ids}))
        rule = Rule(temperature, sampling._replace(stop_token_ids=stops), self.tokenizer)
        done: dict[int, Any] = {}
        jobs = self._continuations(forks, rule, generator, scored=False)
        self._run(jobs, done, lambda row: on_finish and on_finish(row, len(done[row][0])))
        rows = [done[row] for row in range(len(forks))]
        return Continuations([[*row[0]] for row in rows], [row[1] for row in rows])

    def sampling_odds(self, episodes: Episodes) -> Odds:
        """As `ActorCritic.sampling_odds`. Episodes without `sampling_logprobs` are scored."""
        episodes = episodes.to("cpu")
        if (taken := episodes.sampling_logprobs) is None:
            taken = self._score(episodes)
        taken = taken.where(episodes.mask, 0).clamp(max=0)
        return Odds(taken, taken.expm1().neg().log())

    def _score(self, episodes: Episodes) -> torch.Tensor:
        rule = Rule(episodes.temperature, episodes.sampling, self.tokenizer)
        stretches, jobs, places = episodes.sequences(), [], []
        texts = [stretch.context + stretch.ids for stretch in stretches]
        require_fit(texts, 0, self.context_length, self.vocabulary_size, "episode")
        for (row, start, context, ids), text in zip(stretches, texts, strict=True):
            actions = episodes.mask[row, start : start + len(ids)].nonzero()[:, 0]
            if wanted := (actions + len(context)).tolist():
                key = ["score", text, wanted, *settings_of(rule).values()]
                jobs.append(Job(key, partial(self._sampler.logprobs, text, wanted, rule)))
                places.append((row, start + actions))
        done: dict[int, Any] = {}
        self._run(jobs, done)
        taken = torch.zeros(episodes.mask.shape)
        for number, place in enumerate(places):
            taken[place] = torch.tensor(done[number])
        return taken

    def _run(
        self, jobs: list[Job], done: dict[int, Any], notify: Callable[[int], Any] | None = None
    ) -> None:
        """Fill `done` with each job's result, by its number, so that a failure leaves those."""

        def work(number: int) -> None:
            key, compute = jobs[number]
            done[number] = self._journal.recall(key, compute) if self._journal else compute()

        self._connection.run(work, len(jobs), notify)

    def _continuations(
        self, forks: Sequence[Fork], rule: Rule, generator: torch.Generator | None, scored: bool
    ) -> list[Job]:
        sampling = rule.sampling
        if self._journal and generator is None:
            raise ValueError("a journal resumes a run by its seed, so pass seed=")
        self._sampler.require_drawable(rule)
        settings = [*settings_of(rule).values(), sampling.stop, sorted(sampling.stop_token_ids)]
        seeds = torch.randint(2**62, (len(forks),), generator=generator, device="cpu").tolist()
        return [
            Job(
                [fork[:4], settings, seed, scored],
                partial(self._sampler.write, fork, rule, seed, scored),
            )
            for fork, seed in zip(forks, seeds, strict=True)
        ]
