"""The engine's public face: `read`, and the prompt that it returns."""

import os
from collections.abc import Iterator, Sequence, Sized
from contextlib import closing, contextmanager, nullcontext
from types import TracebackType
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from longstraw.config.settings import MAX_CONTEXT_LENGTH
from longstraw.engine.admission import attach
from longstraw.engine.replay import Replay, replay
from longstraw.engine.sample import Response, sample
from longstraw.engine.sampling import Sampling, end_tokens, noise_key
from longstraw.engine.span import Progress, Span, no_progress
from longstraw.errors import UnsweptGradientError, UserError, brief
from longstraw.models.attach import AttachedModel
from longstraw.models.rope import rope_settings
from longstraw.plan.budget import pinnable_bytes
from longstraw.plan.placement import Room
from longstraw.plan.sizes import PAGE_SIZE
from longstraw.state.gauges import HOST, free_bytes
from longstraw.state.tier import Usage
from longstraw.state.tiers import Storage

Ids = Sequence[int] | np.ndarray | Tensor


def read(
    model: nn.Module,
    prompt_ids: Ids,
    chunk_size: int = 512,
    gradient: Literal["exact", "detached"] = "exact",
    *,
    page_size: int | None = None,
    capsule_ratio: float | None = None,
    capsule_bytes: int | None = None,
    cpu_offload: bool = True,
    offload_dir: str | os.PathLike[str] | None = None,
    progress: Progress = no_progress,
) -> "Prompt":
    """Read a prompt, `chunk_size` tokens at a time and with no graph. Use the result in a `with` block.

    `model` is a stock transformers or PEFT causal LM, and is left as it was found. With `gradient="detached"`
    the prompt's state is a constant, and `backward()` has nothing to do. `page_size`, rounded up to whole
    chunks, is how many past tokens one attention call covers.

    At most `capsule_ratio` of the state, and `capsule_bytes` of it and its gradient, stay on the device. The rest
    goes to pinned host memory, behind a GPU and with `cpu_offload`, and then to a nameless file in `offload_dir`.
    """
    if gradient not in ("exact", "detached"):
        raise UserError(f"gradient must be 'exact' or 'detached', not {brief(gradient)}.")
    if capsule_ratio is not None and not 0 <= capsule_ratio <= 1:
        raise UserError(f"capsule_ratio must be from 0 to 1, not {brief(capsule_ratio)}.")
    attached = attach(model)
    page_size = PAGE_SIZE[attached.device.type == "cuda"] if page_size is None else page_size
    _require_count("chunk_size", chunk_size)
    _require_count("page_size", page_size)
    host_bytes = pinnable_bytes(free_bytes(HOST), cpu_offload) if attached.device.type == "cuda" else 0
    storage = Storage(Room(capsule_ratio, capsule_bytes, host_bytes), offload_dir)
    return read_into(storage, attached, prompt_ids, chunk_size, page_size, gradient == "exact", progress)


def read_into(
    storage: Storage,
    model: AttachedModel,
    prompt_ids: Ids,
    chunk_size: int,
    page_size: int,
    exact: bool,
    progress: Progress,
) -> "Prompt":
    """`read` for the trainer, which has divided the memory itself."""
    ids = _checked_ids("prompt", prompt_ids, model)
    _require_positions(model, len(ids))
    # The last token starts every response, so the first response token is scored like all the others.
    span = Span(model, ids[:-1], chunk_size, page_size, keeps_gradient=exact, storage=storage)
    try:
        span.read(progress)
    except BaseException:
        span.close()
        raise
    return Prompt(span, head=int(ids[-1]))


class Prompt:
    """A prompt that has been read. It is valid until it is closed or the weights change."""

    def __init__(self, span: Span, head: int) -> None:
        self._span, self._head = span, head
        self._model = span.model

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        unswept = self.needs_sweep
        self._span.close()
        if unswept and error is None:
            raise UnsweptGradientError(
                "Gradient reached the prompt and was never swept, so the weights' gradient is incomplete. "
                "Call prompt.backward() after the last loss.backward(), or read with gradient='detached'."
            )

    @property
    def state_bytes(self) -> int:
        """The size of the prompt's pages, and of its recurrent state at chunk boundaries."""
        return self._span.store.state_bytes

    @property
    def usage(self) -> Usage:
        """The most that each tier has held of the state and its gradient, and the bytes moved."""
        return self._span.storage.usage

    @property
    def needs_sweep(self) -> bool:
        """Whether the prompt holds gradient that `backward()` has yet to carry to the weights."""
        return self._span.store.has_gradient

    def sample(
        self,
        num_responses: int,
        max_new_tokens: int = 512,
        *,
        min_new_tokens: int = 0,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float | None = None,
        stop_strings: str | Sequence[str] | None = None,
        tokenizer: Any = None,
        seed: int | None = None,
        batch_size: int | None = None,
        after: Ids | None = None,
        progress: Progress = no_progress,
    ) -> list[Tensor]:
        """Decode responses, in waves of `batch_size` if it is given. Each is a 1-D tensor with the id that ended it.

        A response ends at an end token of the model's generation config or of `tokenizer`, or at a stop
        string, which needs `tokenizer`. Temperature 0 is greedy. Without `seed`, torch's generator picks one.

        `after` is the response so far, such as one that was sampled and then a tool's output. Sampling goes on
        from there, and only the new tokens are returned.
        """
        _require_count("num_responses", num_responses)
        stops = (stop_strings,) if isinstance(stop_strings, str) else tuple(stop_strings or ())
        ends = end_tokens(self._model.lm, tokenizer)
        sampling = Sampling(max_new_tokens, min_new_tokens, temperature, top_k, top_p, min_p, ends, stops, tokenizer)
        seed = int(torch.randint(2**62, ())) if seed is None else seed
        with nullcontext(self) if after is None else self._followed_by(after) as prompt:
            responses = prompt.decode(
                sampling, [noise_key(seed, i) for i in range(num_responses)], progress, batch_size
            )
        return [torch.tensor(response.ids, device=self._model.device) for response in responses]

    def decode(
        self, sampling: Sampling, keys: Sequence[int], progress: Progress = no_progress, batch_size: int | None = None
    ) -> list[Response]:
        """`sample` for the trainer: one response for each noise key, with the sampler's log-probabilities."""
        self._require_fresh()
        _require_positions(self._model, self._span.stop + sampling.max_new_tokens)
        batch_size = len(keys) if batch_size is None else batch_size
        _require_count("batch_size", batch_size)
        waves = (keys[first : first + batch_size] for first in range(0, len(keys), batch_size))
        return [response for wave in waves for response in sample(self._span, self._head, sampling, wave, progress)]

    def logprobs(self, response: Ids, temperature: float = 1.0) -> Tensor:
        """The log-probability of each token of `response`, with a graph."""
        return self.replay([response], temperature).logprobs[0]

    def replay(self, responses: Sequence[Ids], temperature: float = 1.0) -> Replay:
        """`logprobs` for several responses in one padded batch, with their entropy and mask."""
        if not 0 < temperature < torch.inf:
            raise UserError(f"temperature must be above 0 to take log-probabilities, not {temperature}.")
        _require_count("the number of responses", len(responses))
        self._require_fresh()
        checked = [_checked_ids("response", response, self._model) for response in responses]
        _require_positions(self._model, self._span.stop + max(map(len, checked)))
        return replay(self._span, self._head, checked, temperature)

    def backward(self, progress: Progress = no_progress) -> None:
        """The sweep: carry the gradient that has reached the prompt's state on to the weights."""
        self._require_fresh()
        try:
            self._span.sweep(progress)
        except BaseException:
            self._span.close()  # sweeping again would count the finished chunks twice
            raise

    @contextmanager
    def _followed_by(self, tokens: Ids) -> Iterator["Prompt"]:
        self._require_fresh()
        parent, ids = self._span, _checked_ids("response so far", tokens, self._model)
        _require_positions(self._model, parent.stop + len(ids) + 1)
        before_last = torch.cat([ids.new_tensor([self._head]), ids[:-1]])
        with closing(Span(self._model, before_last, parent.chunk_size, parent.page_size, False, parent)) as span:
            span.read(no_progress)
            yield Prompt(span, head=int(ids[-1]))

    def _require_fresh(self) -> None:
        self._span.store.require_open()
        self._model.require_same_weights()


def _require_count(name: str, value: object) -> None:
    if not isinstance(value, int) or value < 1:
        raise UserError(f"{name} must be a whole number, at least 1, not {brief(value)}.")


def _checked_ids(name: str, ids: Ids, model: AttachedModel) -> Tensor:
    """A private copy in host memory, so that the sweep recomputes the tokens that were read."""
    if isinstance(ids, Sized) and getattr(ids, "ndim", None) != 0 and len(ids) > MAX_CONTEXT_LENGTH:
        raise UserError(f"The {name} has {len(ids):,} tokens, and the most is {MAX_CONTEXT_LENGTH:,}.")
    try:
        tensor = torch.as_tensor(ids)
    except (TypeError, ValueError, RuntimeError):
        raise UserError(f"The {name} must be token ids, as a list or a 1-D tensor, not {brief(ids)}.") from None
    if tensor.ndim != 1 or len(tensor) == 0:
        raise UserError(f"The {name} must be one non-empty row of token ids; its shape is {list(tensor.shape)}.")
    if tensor.is_floating_point() or tensor.dtype == torch.bool:
        raise UserError(f"The {name}'s token ids must be integers, not {tensor.dtype}.")
    tensor = tensor.to("cpu", torch.int32 if tensor.dtype == torch.int32 else torch.long)
    outside = tensor[(tensor < 0) | (tensor >= model.vocab_size)]
    if len(outside):
        raise UserError(
            f"The {name} holds token id {int(outside[0])}, but the model has {model.vocab_size} tokens. "
            "Is the tokenizer this model's own?"
        )
    return tensor.to(torch.int32, copy=True)


def _require_positions(model: AttachedModel, positions: int) -> None:
    """Rotary positions run on past a model's length, as in stock transformers; learned ones do not exist."""
    limit = getattr(model.config, "max_position_embeddings", None)
    if limit and positions > limit and not rope_settings(model.config):
        raise UserError(f"This needs {positions:,} positions, and the model has embeddings for {limit:,}.")
