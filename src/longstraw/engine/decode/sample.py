"""The sample phase: responses decode in one batch against one copy of their parents' pages.

The batching is continuous: a response that ends gives its slot to the next one in the queue.
"""

import math
from collections import deque
from collections.abc import Sequence

import torch

from longstraw.data.trajectory import Trajectory
from longstraw.engine.decode.decoder import Decoder
from longstraw.engine.decode.responses import Responses, Start
from longstraw.engine.decode.sampling import Sampling
from longstraw.engine.span import Progress
from longstraw.errors import UserError
from longstraw.models.attach import AttachedModel

FLOPS_WORTH_COMPILING = 2e10


def sample(
    starts: Sequence[Start],
    sampling: Sampling,
    batch_size: int,
    progress: Progress,
    copies_weights: bool = False,
    captures: bool = False,
) -> list[Trajectory]:
    """Return one response for each of `starts`. `decode` explains the other arguments."""
    responses = Responses(starts)
    decode(responses, sampling, batch_size, progress, copies_weights, captures)
    return list(responses.by_row.values())


@torch.no_grad()
def decode(
    responses: Responses, sampling: Sampling, batch_size: int, progress: Progress, copies_weights: bool, captures: bool
) -> None:
    """Decode the responses to their ends, at most `batch_size` at a time.

    `copies_weights` allows a faster copy of the weights, and `captures` allows CUDA graphs.
    """
    parents = [start.parent for start in responses.starts]
    model = parents[0].model
    for parent in parents:
        model.rope.require_within(parent.rope_length, parent.stop + sampling.max_new_tokens)
    slots = min(batch_size, len(parents))
    with model.decoding(slots, copies_weights):
        compiles = is_worth_compiling(model, [parent.stop for parent in parents], sampling.max_new_tokens)
        decoder = Decoder(model, sampling, slots, captures=captures, compiles=compiles)
        responses.begin(decoder)
        if restored := sum(len(response.ids) for response in responses.by_row.values()):
            progress(restored)
        waiting = [row for row in responses.unfinished if not row.length]
        queue = deque(sorted(waiting, key=lambda row: row.parent.rope_length))
        while queue or decoder.rows:
            while queue and decoder.can_add(queue[0]):
                decoder.add(queue.popleft())
            draws = decoder.step()
            for row, token, logprob in draws:
                if add_draw(responses.by_row[row], token, logprob, sampling, model):
                    decoder.remove(row)
                    responses.end(row)
            progress(len(draws))
            responses.state.rest_while_decoding()
    responses.finish()


def add_draw(response: Trajectory, token: int, logprob: float, sampling: Sampling, model: AttachedModel) -> bool:
    """Add a token to a response, and return whether that has ended."""
    _require_finite(logprob, model.lm.dtype)
    response.ids.append(token)
    response.logprobs.append(logprob)
    response.truncated = not sampling.ends(response.ids)
    return not response.truncated or len(response.ids) == sampling.max_new_tokens


def is_worth_compiling(model: AttachedModel, prompt_lengths: Sequence[int], tokens: int) -> bool:
    """Return whether a CPU has so much attention to do that a compiled kernel repays its second of compiling."""
    flops_per_pair = sum(layer.pairs.flops for layer in model.plan.layers if layer.pairs and layer.sees_all)
    pairs = sum(tokens * (length + tokens // 2) for length in prompt_lengths)
    return model.device.type == "cpu" and flops_per_pair * pairs >= FLOPS_WORTH_COMPILING


def _require_finite(logprob: float, dtype: torch.dtype) -> None:
    if math.isfinite(logprob):
        return
    if dtype == torch.float16:
        remedy = "float16 overflows on some models: use bfloat16 or float32"
    else:
        remedy = "check its weights, and lower the learning rate if training led here"
    raise UserError(f"The model's logits are not finite; {remedy}.")
