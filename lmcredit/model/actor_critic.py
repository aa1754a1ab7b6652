"""A causal language model with a value head."""

import dataclasses
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from tqdm.auto import tqdm

from lmcredit.backends.layout import result_dtype
from lmcredit.episodes.prompts import Prompt, context_length
from lmcredit.episodes.record import Columns, Episodes, Sampling
from lmcredit.estimators import checks
from lmcredit.model import LanguageModel, storage
from lmcredit.model.attachments import evaluating, exclusive, input_device
from lmcredit.model.batching import unpack
from lmcredit.model.decoding import CachedDecoder, Decoder, choose_decoder
from lmcredit.model.drawing import require_numbers
from lmcredit.model.forking import Continuations, Fork, Odds, Rule, require_forks_fit
from lmcredit.model.forward import (
    Reading,
    can_skip_above,
    plain_inputs,
    read_episodes,
    skipping_above,
)
from lmcredit.model.heads import HEADS, ValueHead, layers_of, split_values
from lmcredit.model.logprobs import token_logprobs, token_odds
from lmcredit.model.request import Request, end_tokens
from lmcredit.model.sampling import recorded, write


class Scored(NamedTuple):
    """As in `Episodes`: 0 where they do not apply, and None if there is no critic."""

    logprobs: Tensor  # [B, T]
    values: Tensor | None  # [B, T]
    bootstrap: Tensor | None  # [B]
    entropy: Tensor | None  # [B, T], if asked for


class ActorCritic(nn.Module):
    """`lm` is the policy: any causal LM, PEFT-wrapped or not. `value_head` is the critic: "pooled",
    "linear", a module of your own (see `heads`), or None for a method that needs none.

    Sampling and scoring never use dropout, whatever mode the model is in.
    """

    stratifies_forks = True

    def __init__(
        self, lm: LanguageModel, tokenizer: Any, value_head: str | nn.Module | None = "pooled"
    ) -> None:
        super().__init__()
        if not hasattr(lm, "get_output_embeddings") or lm.get_output_embeddings() is None:
            raise TypeError(
                f"{type(lm).__name__} has no LM head; load it with AutoModelForCausalLM"
            )
        if lm.config.is_encoder_decoder:
            raise TypeError(f"{type(lm).__name__} is an encoder-decoder, not a causal LM")
        self.lm, self.tokenizer = lm, tokenizer
        with evaluating(lm):  # it refuses a model that we could not run rightly
            head = self.new_head(value_head) if isinstance(value_head, str) else value_head
        layers_of(head)
        self.value_head: Any = head
        self._skippable: dict[int, bool] = {}

    @classmethod
    def from_pretrained(
        cls,
        name: str | Path,
        *,
        value_head: str | nn.Module | None = "saved",
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.float32,
        **options: Any,
    ) -> Self:
        """Load by Hub name or folder, in float32 on the CPU unless asked.

        By default the head is the one saved with the model or, if there is none, a new pooled one.
        A module of your own is given the saved weights of its class. `options` go to transformers.
        """
        if isinstance(value_head, str):
            checks.check_choice("value_head", value_head, ("saved", *HEADS))
        lm, tokenizer, other_heads = storage.load_lm(name, dtype, **options)
        head, saved = storage.choose_head(name, value_head, other_heads, **options)
        model = cls(lm if device is None else lm.to(device), tokenizer, head)
        if saved:
            saved.load_into(model.value_head, lm)
        if isinstance(head, nn.Module):
            head.to(model.device)
        return model

    def save_pretrained(self, folder: str | Path) -> None:
        """Write the model (a PEFT model's adapter only), its tokenizer and the value head.

        Whatever stops it, the folder then loads as the old checkpoint or as the new one.
        """
        with exclusive(self.lm):
            storage.save(self.lm, self.tokenizer, self.value_head, Path(folder))

    def save_head(self, folder: str | Path) -> None:
        """Replace only the value head, in a folder that holds this model."""
        if self.value_head is None:
            raise ValueError("this model has no value head")
        storage.save_head(self.lm, self.value_head, Path(folder))

    def new_head(self, kind: str) -> ValueHead:
        """An untrained head for this model: the same one in every process."""
        checks.check_choice("value_head", kind, tuple(HEADS))
        with torch.no_grad(), evaluating(self.lm):
            inputs = plain_inputs([[0]], self.device)
            states = self.lm(**inputs, output_hidden_states=True).hidden_states
        if not states or {state.shape for state in states} != {(1, 1, states[0].shape[-1])}:
            raise ValueError("this model's layers differ in shape, so pass value_head=None")
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            head = HEADS[kind](states[0].shape[-1], len(states) - 1).fresh()
        return head.to(self.device, result_dtype(states[0]))

    @property
    def device(self) -> torch.device:
        return input_device(self.lm)

    @property
    def vocabulary_size(self) -> int:
        return len(self.lm.get_input_embeddings().weight)

    @property
    def context_length(self) -> float:
        return context_length(self.lm.config)

    @cached_property
    def decoder_class(self) -> type[Decoder]:
        with torch.no_grad(), evaluating(self.lm):
            return choose_decoder(self.lm, self.vocabulary_size)

    def stop_ids(self, more: Iterable[int] | int | None = None) -> set[int]:
        """The model's own end tokens, and `more`."""
        sources = getattr(self.lm, "generation_config", None), self.lm.config, self.tokenizer
        return end_tokens(more, self.vocabulary_size, *sources)

    @torch.inference_mode(False)  # its tensors could not be scored with gradients later
    @torch.no_grad()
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
        batch_size: int = 256,
        progress: bool = True,
    ) -> Episodes:
        """Draw completions, in prompt order, from softmax(logits / temperature).

        Nothing is filtered unless `top_k` or `top_p` asks; temperature 0 is greedy. A prompt is
        text, token ids, or chat messages, whose template is shown the `tools`. A row ends at an end
        token of the model or of `stop_token_ids`, or with the token that completes a `stop` string;
        otherwise it is truncated. `columns` hold an entry for each prompt, for reward functions.
        Without a `seed`, torch's global generator is used. At most `batch_size` rows run at once,
        fewer if they are long.
        """
        checks.check_count("batch_size", batch_size)
        request = Request.checked(
            self,
            prompts,
            max_new_tokens,
            samples_per_prompt,
            temperature=temperature,
            stop_token_ids=stop_token_ids,
            columns=columns,
            top_p=top_p,
            top_k=top_k,
            stop=stop,
            tools=tools,
        )
        generator = None if seed is None else torch.Generator().manual_seed(operator.index(seed))
        style: dict[str, Any] = {"desc": "sampling", "unit": "row", "leave": False, "delay": 1}
        with evaluating(self.lm):
            decoder = self.decoder_class(self.lm, layers_of(self.value_head))
            drafts = write(decoder, request.forks, request.rule, generator, batch_size)
            with tqdm(drafts, total=len(request.forks), disable=not progress, **style) as counted:
                episodes = recorded(counted, decoder, self.tokenizer, self.value_head)
        return request.labelled(episodes)

    @torch.no_grad()
    def sample_forks(
        self,
        forks: Sequence[Fork],
        temperature: float,
        sampling: Sampling,
        stop_ids: Iterable[int] = (),
        generator: torch.Generator | None = None,
        *,
        batch_size: int = 256,
        on_finish: Callable[[int, int], object] | None = None,
    ) -> Continuations:
        """Continue each fork. `on_finish` is told each one's number and its count of new tokens.

        A text that several forks begin is run once; beyond that, n new tokens feed at most n. A
        family is stratified: its mean is unbiased and varies less, but no member is a fair draw.
        """
        checks.check_positive("temperature", temperature)
        checks.check_count("batch_size", batch_size)
        require_forks_fit(forks, self.context_length, self.vocabulary_size)
        stops = frozenset(self.stop_ids({*stop_ids, *sampling.stop_token_ids}))
        rule = Rule(temperature, sampling._replace(stop_token_ids=stops), self.tokenizer)
        result = Continuations([[] for _ in forks], [True] * len(forks))
        with evaluating(self.lm):
            for draft in write(self.decoder_class(self.lm), forks, rule, generator, batch_size):
                result.completions[draft.number] = draft.tokens
                result.truncated[draft.number] = draft.truncated
                if on_finish is not None:
                    on_finish(draft.number, len(draft.tokens))
        return result

    @torch.no_grad()
    def sampling_odds(self, episodes: Episodes, batch_size: int = 64) -> Odds:
        """Each token's chance under the episodes' own filters, accurate near both 0 and 1."""
        order, parts = [], []
        for rows, part in self._batches(episodes, batch_size):
            with evaluating(self.lm):
                reading, tokens = _at_actions(*self.read(part, ()), part)
                flat = token_odds(self.lm, reading, tokens, part.temperature, part.sampling)
            parts.append(unpack(torch.stack(flat, 1), part.mask))
            order += rows
        taken, other = torch.cat(parts)[torch.tensor(order).argsort()].unbind(2)
        return Odds(taken, other.where(episodes.mask.to(self.device), -math.inf))

    def score(
        self, episodes: Episodes, *, entropy: bool = False, detach_critic: bool = False
    ) -> Scored:
        """The episodes' log-probs and values under the present weights, with gradients.

        The logits are computed in tiles, forward and backward. With `detach_critic`, a value loss
        trains the head only and leaves the language model alone.
        """
        episodes = episodes.to(self.device)
        with evaluating(self.lm):
            reading, seen = self.read(episodes)
            logprobs = entropies = reading.features.new_zeros(0, dtype=result_dtype(*reading))
            if episodes.mask.any():
                logprobs, entropies = token_logprobs(
                    self.lm, *_at_actions(reading, seen, episodes), episodes.temperature, entropy
                )
        require_numbers(logprobs)
        values = bootstrap = None
        if self.value_head is not None:
            states = unpack(reading.states.detach() if detach_critic else reading.states, seen)
            values, bootstrap = split_values(self.value_head(states), episodes)
        return Scored(
            unpack(logprobs, episodes.mask),
            values,
            bootstrap,
            unpack(entropies, episodes.mask) if entropy else None,
        )

    forward = score

    @torch.no_grad()
    def rescore(self, episodes: Episodes, batch_size: int = 64) -> Episodes:
        """The episodes with this model's log-probs, values and bootstrap, without gradients."""

        def renewed(part: Episodes) -> Episodes:
            logprobs, values, bootstrap, _ = self.score(part)
            return dataclasses.replace(part, logprobs=logprobs, values=values, bootstrap=bootstrap)

        return self._renew(episodes, batch_size, renewed)

    @torch.no_grad()
    def evaluate(self, episodes: Episodes, batch_size: int = 64) -> Episodes:
        """The episodes with the value head's values and bootstrap, and nothing else changed."""
        if self.value_head is None:
            raise ValueError("this model has no value head")

        def renewed(part: Episodes) -> Episodes:
            states = unpack(*self.hidden_states(part))
            values, bootstrap = split_values(self.value_head(states), part)
            return dataclasses.replace(part, values=values, bootstrap=bootstrap)

        return self._renew(episodes, batch_size, renewed)

    @torch.no_grad()
    def reference_logprobs(self, episodes: Episodes, reference: Self | None = None) -> Tensor:
        """Log-probs `[B, T]` under a second model or, by default, with the PEFT adapter off."""
        if reference is not None:
            if reference.vocabulary_size != self.vocabulary_size:
                raise ValueError(
                    "the reference has another vocabulary, so its log-probs do not compare"
                )
            return reference.score(episodes).logprobs.to(self.device)
        if not hasattr(self.lm, "disable_adapter"):
            raise ValueError("this model has no PEFT adapter to switch off; pass a reference model")
        with evaluating(self.lm), self.lm.disable_adapter():
            return self.score(episodes).logprobs

    def read(
        self, episodes: Episodes, layers: Sequence[int] | None = None
    ) -> tuple[Reading, Tensor]:
        """The model's view of each row's states, and where they lie in `[B, T + 1]`.

        The hidden `layers` are by default the value head's.
        """
        layers = layers_of(self.value_head) if layers is None else layers
        cached = self.decoder_class is CachedDecoder  # choosing refuses a model that is not causal
        return read_episodes(self.lm, episodes, layers, cached)

    @torch.no_grad()
    def hidden_states(
        self, episodes: Episodes, layers: Sequence[int] | None = None
    ) -> tuple[Tensor, Tensor]:
        """`read`'s states `[N, layers·H]` and their places, without the layers above them."""
        layers = layers_of(self.value_head) if layers is None else layers
        top = max(layers) if min(layers) >= 0 else None
        with evaluating(self.lm):
            self.decoder_class  # noqa: B018 (chosen while every layer still runs)
            if top is not None and top not in self._skippable:
                self._skippable[top] = can_skip_above(self.lm, top)
            with skipping_above(self.lm, top if top is not None and self._skippable[top] else None):
                reading, seen = self.read(episodes, layers)
        return reading.states, seen

    def _batches(self, episodes: Episodes, size: int) -> Iterator[tuple[list[int], Episodes]]:
        """Rows of one prompt stay together, to share it; then similar lengths, to save padding."""
        checks.check_count("batch_size", size)
        pairs = zip(episodes.prompt_ids, episodes.lengths.tolist(), strict=True)
        keys = [(len(prompt), prompt, length) for prompt, length in pairs]
        order = sorted(range(len(keys)), key=keys.__getitem__)
        for start in range(0, max(len(order), 1), size):
            rows = order[start : start + size]
            yield rows, episodes[rows].to(self.device)

    def _renew(
        self, episodes: Episodes, batch_size: int, renewed: Callable[[Episodes], Episodes]
    ) -> Episodes:
        order, parts = [], []
        for rows, part in self._batches(episodes, batch_size):
            parts.append(renewed(part))
            order += rows
        return Episodes.concat(parts)[torch.tensor(order).argsort()]


def _at_actions(reading: Reading, seen: Tensor, episodes: Episodes) -> tuple[Reading, Tensor]:
    """The states at which the policy chose, and the tokens that it chose."""
    features = reading.features[pad(episodes.mask, (0, 1))[seen]]
    return Reading(features, features[:, :0], reading.head_dtype), episodes.token_ids[episodes.mask]
