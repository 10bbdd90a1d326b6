from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves

from longstraw import UserError
from longstraw.engine.decode import capture
from longstraw.engine.decode.sample import Start, sample
from longstraw.engine.decode.sampling import Sampling
from longstraw.engine.span import Span, no_progress
from longstraw.engine.verify.admission import attach
from tests.tiny import random_ids, saved, tiny_model


class RecordedOps(TorchDispatchMode):
    """As a CUDA graph does, it repeats the same operations on the same memory and runs none of the model's Python."""

    stream = staticmethod(nullcontext)

    def __init__(self, _device):
        super().__init__()

    def __torch_dispatch__(self, op, _types, given=(), named=None):
        assert op.overloadpacket not in (torch.ops.aten._local_scalar_dense, torch.ops.aten.nonzero), "it would wait"
        result = op(*given, **(named or {}))
        self.ops.append((op, given, named or {}, result))
        return result

    def begin(self):
        self.ops = []
        self.__enter__()

    def end(self):
        self.__exit__(None, None, None)
        ops = self.ops

        def replay():
            for op, given, named, result in ops:
                for old, new in zip(tree_leaves(result), tree_leaves(op(*given, **named)), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)

        return replay


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "qwen3_5_text"])
def test_captured_steps_sample_the_same_as_rows_finish(family, device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(capture, "CudaGraphs", RecordedOps)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: bool(_get_current_dispatch_mode()))
    model, passes = tiny_model(family, lora=True).to(device), []
    spans = [Span(attach(model), random_ids(length), 8, 16, False) for length in (5, 30)]
    spans[1].model = spans[0].model
    for span in spans:
        span.read(no_progress)
    starts = [Start(span, 50, key) for span in spans for key in range(4)]
    sampling = Sampling(20, end_tokens=tuple(range(25)))
    wanted = sample(starts, sampling, 8, no_progress)
    model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
    found = sample(starts, sampling, 8, no_progress, captures=True)
    assert len({len(response.ids) for response in found}) > 2 and len(passes) == 2
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours.ids == theirs.ids and ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)


def test_routed_experts_are_refused(train):
    with pytest.raises(UserError, match="cuda_graphs cannot record routed experts"):
        train(model_name=saved(tiny_model("qwen3_moe")), cuda_graphs=True)
