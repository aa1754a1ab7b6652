"""A causal language model with a value head."""

import dataclasses
import operator
from collections.abc import Iterable, Sequence
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from tqdm.auto import tqdm

from lmcredit.backends.layout import result_dtype
from lmcredit.episodes.prompts import Prompt, context_length, encode_prompts, require_fit
from lmcredit.episodes.record import Episodes, fresh_groups
from lmcredit.estimators import checks
from lmcredit.model import LanguageModel, storage
from lmcredit.model.decoding import CachedDecoder, Decoder, choose_decoder
from lmcredit.model.fast_cpu import evaluating
from lmcredit.model.forward import Reading, read
from lmcredit.model.heads import HEADS, ValueHead
from lmcredit.model.logprobs import token_logprobs
from lmcredit.model.sampling import sample_batch

MAX_SAMPLED_TOKENS = 10**9  # rows × max_new_tokens in one call


class Scored(NamedTuple):
    """As in `Episodes`: 0 where they do not apply, and None if there is no critic."""

    logprobs: Tensor  # [B, T]
    values: Tensor | None  # [B, T]
    bootstrap: Tensor | None  # [B]
    entropy: Tensor | None  # [B, T], if asked for


class ActorCritic(nn.Module):
    """`lm` is the policy: any causal LM, PEFT-wrapped or not. `value_head` is the critic: "pooled",
    "linear", or None for a method that needs none.

    Sampling and scoring never use dropout, whatever mode the model is in.
    """

    def __init__(
        self, lm: LanguageModel, tokenizer: Any, value_head: str | None = "pooled"
    ) -> None:
        super().__init__()
        if not hasattr(lm, "get_output_embeddings") or lm.get_output_embeddings() is None:
            raise TypeError(
                f"{type(lm).__name__} has no LM head; load it with AutoModelForCausalLM"
            )
        if lm.config.is_encoder_decoder:
            raise TypeError(f"{type(lm).__name__} is an encoder-decoder, not a causal LM")
        if getattr(getattr(lm, "active_peft_config", None), "is_prompt_learning", False):
            raise ValueError(
                "prompt-learning adapters add tokens of their own; use LoRA or the like"
            )
        self.lm, self.tokenizer = lm, tokenizer
        self.value_head = None if value_head is None else self.new_head(value_head)

    @classmethod
    def from_pretrained(
        cls,
        name: str | Path,
        *,
        value_head: str | None = "saved",
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.float32,
        **options: Any,
    ) -> Self:
        """Load by Hub name or folder, in float32 on the CPU unless asked.

        By default the head is the one saved with the model or, if there is none, a new pooled one.
        `options` go to transformers.
        """
        if value_head is not None:
            checks.check_choice("value_head", value_head, ("saved", *HEADS))
        lm, tokenizer = storage.load_lm(name, dtype, **options)
        saved = storage.load_head(name, **options) if value_head == "saved" else None
        kind = saved[0] if saved else "pooled" if value_head == "saved" else value_head
        model = cls(lm if device is None else lm.to(device), tokenizer, kind)
        if saved and model.value_head is not None:
            model.value_head.load_state_dict(saved[1])
        return model

    def save_pretrained(self, folder: str | Path) -> None:
        """Write the model (a PEFT model's adapter only), its tokenizer and the value head."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        self.lm.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        storage.save_head(self.value_head, Path(folder))

    def new_head(self, kind: str) -> ValueHead:
        """An untrained head for this model: the same one in every process."""
        checks.check_choice("value_head", kind, tuple(HEADS))
        with torch.no_grad(), evaluating(self.lm):
            ids = torch.zeros(1, 1, dtype=torch.int64, device=self.device)
            inputs = {"input_ids": ids, "attention_mask": ids + 1, "use_cache": False}
            states = self.lm(**inputs, output_hidden_states=True).hidden_states
        if not states or {state.shape for state in states} != {(1, 1, states[0].shape[-1])}:
            raise ValueError("this model's layers differ in shape, so pass value_head=None")
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(0)
            head = HEADS[kind](states[0].shape[-1], len(states) - 1)
        return head.to(self.device, result_dtype(states[0]))

    @property
    def device(self) -> torch.device:
        return self.lm.device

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
        stops = set()
        for token in () if more is None else [more] if isinstance(more, int | Integral) else more:
            if isinstance(token, str):
                raise TypeError(f"stop token {token!r} is text; give its id")
            if not 0 <= operator.index(token) < self.vocabulary_size:
                raise ValueError(
                    f"stop token {token} is outside the model's {self.vocabulary_size}"
                )
            stops.add(int(token))
        for source in (getattr(self.lm, "generation_config", None), self.lm.config, self.tokenizer):
            own = getattr(source, "eos_token_id", None)
            stops.update([own] if isinstance(own, int) else own or ())
        return stops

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
        batch_size: int = 256,
        progress: bool = True,
    ) -> Episodes:
        """Draw completions from softmax(logits / temperature) and nothing else, in prompt order.

        A prompt is text, a list of chat messages, or token ids. A row ends at an end token of the
        model or of `stop_token_ids`; otherwise it is truncated. Without a `seed`, torch's global
        generator is used. At most `batch_size` rows run at once, fewer if they are long.
        """
        checks.check_count("max_new_tokens", max_new_tokens)
        checks.check_count("samples_per_prompt", samples_per_prompt)
        checks.check_count("batch_size", batch_size)
        checks.check_positive("temperature", temperature)
        stops, encoded = self.stop_ids(stop_token_ids), encode_prompts(self.tokenizer, prompts)
        require_fit(encoded, max_new_tokens, self.context_length, self.vocabulary_size, "prompt")
        count = len(encoded) * samples_per_prompt
        if count * max_new_tokens > MAX_SAMPLED_TOKENS:
            raise ValueError(f"one call samples {MAX_SAMPLED_TOKENS:,} tokens at most; split it up")

        rows = [ids for ids in encoded for _ in range(samples_per_prompt)]
        groups = fresh_groups(len(encoded)).repeat_interleave(samples_per_prompt)
        generator = None if seed is None else torch.Generator().manual_seed(operator.index(seed))
        uniforms = torch.rand(
            count, max_new_tokens, dtype=torch.float64, generator=generator, device="cpu"
        )
        # Similar prompts go together, to save padding. The cache bounds a batch's tokens.
        order = sorted(range(count), key=lambda row: -len(rows[row]))
        parts, done = [], 0
        bar = tqdm(
            total=count, desc="sampling", unit="row", leave=False, delay=1, disable=not progress
        )
        with evaluating(self.lm), bar:
            while done < count:
                room = max(1, 128 * batch_size // (len(rows[order[done]]) + max_new_tokens))
                batch = order[done : done + min(batch_size, room)]
                chosen = [rows[row] for row in batch]
                parts.append(
                    self._sample(chosen, groups[batch], uniforms[batch], temperature, stops)
                )
                done += len(batch)
                bar.update(len(batch))
        return Episodes.concat(parts)[torch.tensor(order).argsort()]

    def _sample(
        self,
        prompts: list[list[int]],
        groups: Tensor,
        uniforms: Tensor,
        temperature: float,
        stops: set[int],
    ) -> Episodes:
        completions, truncated, logprobs, states = sample_batch(
            self.lm, self.decoder_class, prompts, uniforms, temperature, stops, self._layers
        )
        episodes = Episodes.from_ids(
            prompts,
            completions,
            self.tokenizer,
            truncated=truncated,
            groups=groups,
            temperature=temperature,
        ).to(self.device)
        values, bootstrap = (None, None)
        if self.value_head is not None:
            values, bootstrap = split_values(self.value_head(states), episodes)
        return dataclasses.replace(episodes, logprobs=logprobs, values=values, bootstrap=bootstrap)

    def score(
        self, episodes: Episodes, *, entropy: bool = False, detach_critic: bool = False
    ) -> Scored:
        """The episodes' log-probs and values under the present weights, with gradients.

        The logits are computed in tiles, forward and backward. With `detach_critic`, a value loss
        trains the head only and leaves the language model alone.
        """
        episodes = episodes.to(self.device)
        (features, states, plain), seen = self.read(episodes)
        mask = episodes.mask
        logprobs = entropies = features.new_zeros(0, dtype=result_dtype(features))
        if mask.any():
            chosen = (features[pad(mask, (0, 1))[seen]], episodes.token_ids[mask])
            logprobs, entropies = token_logprobs(
                self.lm, *chosen, episodes.temperature, plain, entropy
            )
        values = bootstrap = None
        if self.value_head is not None:
            states = _unpack(states.detach() if detach_critic else states, seen)
            values, bootstrap = split_values(self.value_head(states), episodes)
        return Scored(
            _unpack(logprobs, mask),
            values,
            bootstrap,
            _unpack(entropies, mask) if entropy else None,
        )

    forward = score

    @torch.no_grad()
    def rescore(self, episodes: Episodes, batch_size: int = 64) -> Episodes:
        """The episodes with this model's log-probs, values and bootstrap, without gradients."""
        parts = []
        # Rows of one prompt stay together, to share it; then similar lengths, to save padding.
        pairs = zip(episodes.prompt_ids, episodes.lengths.tolist(), strict=True)
        keys = [(len(prompt), prompt, length) for prompt, length in pairs]
        order = torch.tensor(sorted(range(len(keys)), key=keys.__getitem__), dtype=torch.int64)
        for rows in order.split(batch_size):
            part = episodes[rows].to(self.device)
            logprobs, values, bootstrap, _ = self.score(part)
            parts.append(
                dataclasses.replace(part, logprobs=logprobs, values=values, bootstrap=bootstrap)
            )
        return Episodes.concat(parts)[order.argsort()]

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
        with self.lm.disable_adapter():
            return self.score(episodes).logprobs

    def read(self, episodes: Episodes) -> tuple[Reading, Tensor]:
        """The model's view of every state that has a value, and where they lie in `[B, T + 1]`."""
        if not len(episodes):
            raise ValueError("there are no episodes to score")
        pairs = zip(episodes.prompt_ids, episodes.completion_ids, strict=True)
        sequences = [prompt + completion for prompt, completion in pairs]
        require_fit(sequences, 0, self.context_length, self.vocabulary_size, "episode")
        cached = self.decoder_class is CachedDecoder  # choosing refuses a model that is not causal
        # Nothing follows a finished row's last token, so it need not be fed.
        states = (episodes.lengths + episodes.truncated).clamp(min=1)
        starts = [len(prompt) - 1 for prompt in episodes.prompt_ids]
        fed = [
            ids[: start + n]
            for ids, start, n in zip(sequences, starts, states.tolist(), strict=True)
        ]
        seen = torch.arange(episodes.mask.shape[1] + 1, device=states.device) < states[:, None]
        return read(self.lm, fed, starts, self._layers, cached), seen

    @property
    def _layers(self) -> tuple[int, ...]:
        return () if self.value_head is None else self.value_head.layers


def split_values(of_states: Tensor, episodes: Episodes) -> tuple[Tensor, Tensor]:
    """A head's output `[B, T + 1]` as the values at the actions and the bootstrap."""
    of_states = of_states.to(result_dtype(of_states))
    after = of_states.gather(1, episodes.lengths[:, None])[:, 0]
    return of_states[:, :-1].where(episodes.mask, 0), after.where(episodes.truncated, 0)


def _unpack(flat: Tensor, where: Tensor) -> Tensor:
    return flat.new_zeros(*where.shape, *flat.shape[1:]).index_put((where,), flat.to(where.device))
