"""The engine's public interface: `read`, and the `Prompt` that it returns. The trainer uses the same class."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import islice
from types import TracebackType
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from longstraw.data.trajectory import Trajectory
from longstraw.engine.checks import IdsLike, checked_ids, require_count, require_positions
from longstraw.engine.decode.responses import Start
from longstraw.engine.decode.sampling import Sampling, end_tokens, noise_key
from longstraw.engine.replay import Head, Replay
from longstraw.engine.span import Progress, Span, no_progress
from longstraw.engine.tree import PromptTree
from longstraw.engine.tree_settings import TreeSettings
from longstraw.engine.verify.admission import attach
from longstraw.errors import UnsweptGradientError, UserError, brief
from longstraw.specs.placement import TierBudget, pinnable_bytes
from longstraw.specs.sizes import PAGE_SIZE, TOKENS_WORTH_A_COPY
from longstraw.specs.tiles import KEY_BLOCK
from longstraw.state.gauges import HOST, free_bytes
from longstraw.state.tiers.base import Usage

_SHARE_FOR_A_COPY = 1 / 4  # of the free memory


def read(
    model: nn.Module,
    prompt_ids: IdsLike,
    chunk_size: int = 512,
    gradient: Literal["exact", "sampled", "detached"] = "exact",
    *,
    sweep_share: float = 0.25,
    kept_tokens: int = 0,
    keep_attention: bool = False,
    recompute_layers: bool = False,
    sparse_sampling_tokens: int | None = None,
    page_size: int | None = None,
    capsule_ratio: float | None = None,
    capsule_bytes: int | None = None,
    cpu_offload: bool = True,
    offload_dir: str | os.PathLike[str] | None = None,
    sequence_length: int | None = None,
    progress: Progress = no_progress,
) -> "Prompt":
    """Read a prompt, `chunk_size` tokens at a time and with no graph. Use the result in a `with` block.

    `model` is a stock transformers or PEFT causal LM, and is left as it was found. With `gradient="detached"`
    the prompt's state is a constant, and `backward()` has nothing to do. `page_size`, rounded up to whole
    chunks, is how many past tokens one attention call covers.

    With `gradient="sampled"` the sweep visits about `sweep_share` of the chunks, for an unbiased estimate. The
    chunks within the last `kept_tokens` keep their graphs until the sweep. With `sparse_sampling_tokens`,
    `sample` attends to only so many of the prompt's tokens. `keep_attention` stores attention's results in the tiers,
    so that the sweep does not attend forward again. `recompute_layers` builds one layer's graph at a time.

    At most `capsule_ratio` of the state, and `capsule_bytes` of it and its gradient, stay on the device. The rest
    goes to pinned host memory, behind a GPU and with `cpu_offload`, and then to a nameless file in `offload_dir`.

    A `longrope` or `dynamic` RoPE gets the frequencies of a sequence of `sequence_length` tokens, by default the
    prompt's. A response that would give the stock model those of a longer one is refused.
    """
    if gradient not in ("exact", "sampled", "detached"):
        raise UserError(f"gradient must be 'exact', 'sampled' or 'detached', not {brief(gradient)}.")
    if not 0 < sweep_share <= 1:
        raise UserError(f"sweep_share must be above 0 and at most 1, not {brief(sweep_share)}.")
    if sparse_sampling_tokens is not None:
        require_count("sparse_sampling_tokens", sparse_sampling_tokens, least=2 * KEY_BLOCK)
    if capsule_ratio is not None and not 0 <= capsule_ratio <= 1:
        raise UserError(f"capsule_ratio must be from 0 to 1, not {brief(capsule_ratio)}.")
    attached = attach(model)
    on_gpu = attached.device.type == "cuda"
    if page_size is None:
        page_size = PAGE_SIZE[on_gpu]
    require_count("chunk_size", chunk_size)
    require_count("page_size", page_size)
    require_count("kept_tokens", kept_tokens, least=0)
    host_bytes = pinnable_bytes(free_bytes(HOST), cpu_offload) if on_gpu else 0
    ids = checked_ids("prompt", prompt_ids, attached)
    require_positions(attached, len(ids))
    if sequence_length is not None:
        require_count("sequence_length", sequence_length, least=len(ids))

    attention_budget = None
    if keep_attention:  # it is read back only once, so it takes none of `capsule_bytes`
        host_bytes //= 2
        attention_budget = TierBudget(capsule_ratio, None if capsule_bytes is None else 0, host_bytes)
    settings = TreeSettings(
        chunk_size=chunk_size,
        page_size=page_size,
        replay_tokens=chunk_size,
        tier_budget=TierBudget(capsule_ratio, capsule_bytes, host_bytes),
        attention_budget=attention_budget,
        recomputes_layers=recompute_layers,
        siblings_share_budget=False,
        offload_dir=offload_dir,
        sweep_share=sweep_share if gradient == "sampled" and sweep_share < 1 else None,
        visible_tokens=sparse_sampling_tokens,
        sequence_length=sequence_length or len(ids),
    )
    tree = PromptTree(attached, settings)
    # The last token starts every response, so the first response token is scored like all the others.
    span = tree.read(ids[:-1], keeps_gradient=gradient != "detached", kept_tokens=kept_tokens, progress=progress)
    return Prompt(tree, span, last_token=int(ids[-1]))


class Prompt:
    """A prompt that has been read. It is valid until it is closed or the weights change."""

    def __init__(self, tree: PromptTree, span: Span, last_token: int) -> None:
        """`span` holds all of the prompt but its last token, `last_token`."""
        self._tree = tree
        self._span = span
        self._last_token = last_token
        self._model = tree.model

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        unswept = self._span.has_gradient
        self._span.close()
        if unswept and error is None:
            raise UnsweptGradientError(
                "Gradient reached the prompt and was never swept, so the weights' gradient is incomplete. "
                "Call prompt.backward() after the last loss.backward(), or read with gradient='detached'."
            )

    @property
    def state_bytes(self) -> int:
        """The size of the prompt's pages, and of its recurrent state at chunk boundaries."""
        return self._span.state_bytes

    @property
    def usage(self) -> Usage:
        """The most that each tier has held of the state and its gradient, and the bytes moved."""
        return self._tree.counts.usage

    @property
    def needs_sweep(self) -> bool:
        """Whether the prompt holds gradient that `backward()` has yet to carry to the weights."""
        return self._span.needs_sweep

    def read(self, more_ids: IdsLike, *, kept_tokens: int = 0, progress: Progress = no_progress) -> "Prompt":
        """Return this prompt followed by more tokens, as a document by a question. Only the new tokens are read.

        The result's `backward()` carries its gradient as far as this prompt, whose own `backward()` comes after.
        """
        require_count("kept_tokens", kept_tokens, least=0)
        return self._followed_by("continuation", more_ids, self._span.keeps_gradient, kept_tokens, progress)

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
        after: IdsLike | None = None,
        progress: Progress = no_progress,
    ) -> list[Tensor]:
        """Decode responses, `batch_size` at a time if it is given. Each is a 1-D tensor with the id that ended it.

        A response ends at an end token of the model's generation config or of `tokenizer`, or at a stop
        string, which needs `tokenizer`. Temperature 0 is greedy. Without `seed`, torch's generator picks one.

        `after` is the response so far, such as one that was sampled and then a tool's output. Sampling goes on
        from there, and only the new tokens are returned.
        """
        require_count("num_responses", num_responses)
        if isinstance(stop_strings, str):
            stop_strings = [stop_strings]
        sampling = Sampling(
            max_new_tokens=max_new_tokens,
            min_new_tokens=min_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            stop_strings=tuple(stop_strings or ()),
            end_tokens=end_tokens(self._model.lm, tokenizer),
            tokenizer=tokenizer,
        )
        if batch_size is None:
            batch_size = num_responses
        require_count("batch_size", batch_size)
        self._tree.require_fresh(self._span)
        seed = _seed(seed)
        keys = [noise_key(seed, i) for i in range(num_responses)]
        with ExitStack() as continuations:
            prompt = self
            if after is not None:
                prompt = continuations.enter_context(self._followed_by("response so far", after, keeps_gradient=False))
            require_positions(self._model, prompt._span.stop + max_new_tokens)
            starts = [Start(prompt._span, prompt._last_token, key) for key in keys]
            copies_weights = max_new_tokens >= TOKENS_WORTH_A_COPY and self._has_room_for_a_copy()
            responses = self._tree.sample(starts, sampling, batch_size, progress, copies_weights)
        return [torch.tensor(response.ids, device=self._model.device) for response in responses]

    def logprobs(self, response: IdsLike, temperature: float = 1.0) -> Tensor:
        """Return the log-probability of each token of `response`, with a graph."""
        return self.replay([response], temperature).logprobs[0]

    def replay(self, responses: Sequence[IdsLike], temperature: float = 1.0) -> Replay:
        """Return `logprobs` for several responses in one padded batch, with their entropy and mask."""
        if not 0 < temperature < torch.inf:
            raise UserError(f"temperature must be above 0 to take log-probabilities, not {temperature}.")
        require_count("the number of responses", len(responses))
        self._tree.require_fresh(self._span)
        checked = [checked_ids("response", response, self._model) for response in responses]
        require_positions(self._model, self._span.stop + max(map(len, checked)))
        return self._tree.replay(self._span, self._last_token, checked, temperature)

    def backward(self, progress: Progress = no_progress, *, seed: int | None = None) -> None:
        """Sweep: carry the gradient that has reached the prompt's state on to the weights.

        `seed` sets the chunks of a sampled sweep. Without it, torch's generator picks one.
        """
        self._tree.require_fresh(self._span)
        key = 0
        if self._tree.settings.sweep_share is not None:  # an exact sweep leaves torch's generator alone
            key = noise_key(_seed(seed), self._span.start)
        try:
            self._tree.sweep(self._span, key, progress)
        except BaseException:
            self._span.close()  # sweeping again would count the finished chunks twice
            raise

    def _has_room_for_a_copy(self) -> bool:
        """Return whether a packed copy of the weights would take little of a CPU's free memory, and none is bounded."""
        budget = self._tree.settings.tier_budget
        is_bounded = budget.capsule_ratio is not None or budget.capsule_bytes is not None
        if is_bounded or self._model.device.type != "cpu":
            return False
        return sum(weight.nbytes for weight in self._model.lm.parameters()) <= _SHARE_FOR_A_COPY * free_bytes(HOST)

    def _followed_by(
        self, name: str, tokens: IdsLike, keeps_gradient: bool, kept_tokens: int = 0, progress: Progress = no_progress
    ) -> "Prompt":
        self._tree.require_fresh(self._span)
        ids = checked_ids(name, tokens, self._model)
        require_positions(self._model, self._span.stop + len(ids) + 1)
        before_last = torch.cat([ids.new_tensor([self._last_token]), ids[:-1]])
        span = self._tree.read(
            before_last, self._span, keeps_gradient=keeps_gradient, kept_tokens=kept_tokens, progress=progress
        )
        return Prompt(self._tree, span, last_token=int(ids[-1]))


def sample_together(
    requests: Sequence[tuple[Prompt, Sequence[int]]],
    sampling: Sampling,
    batch_size: int,
    progress: Progress = no_progress,
    on_ready: Callable[[int, list[Trajectory]], None] = lambda request, responses: None,
) -> list[list[Trajectory]]:
    """Sample from several prompts of one tree as one batch. Each request is a prompt and its responses' noise keys.

    `on_ready` gets a request's index and its responses as soon as they have all ended.
    """
    ended: list[dict[int, Trajectory]] = [{} for _ in requests]

    def on_end(request: int, index: int, response: Trajectory) -> None:
        own = ended[request]
        own[index] = response
        if len(own) == len(requests[request][1]):
            on_ready(request, [own[each] for each in sorted(own)])

    starts = []
    for request, (prompt, keys) in enumerate(requests):
        for index, key in enumerate(keys):
            starts.append(Start(prompt._span, prompt._last_token, key, partial(on_end, request, index)))
    tree = requests[0][0]._tree
    responses = iter(tree.sample(starts, sampling, batch_size, progress))
    return [list(islice(responses, len(keys))) for _, keys in requests]


def replay_through(head: Head, prompt: Prompt, responses: Sequence[Tensor]) -> Tensor:
    """Return the values of `head` for each token of the responses, as `[responses, longest, values]` with a graph."""
    return prompt._tree.replay_through(head, prompt._span, prompt._last_token, responses)


def _seed(given: int | None) -> int:
    return int(torch.randint(2**62, ())) if given is None else given
