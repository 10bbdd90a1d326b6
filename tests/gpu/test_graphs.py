"""Decoding as a CUDA graph, on a GPU and on the stand-in."""

import copy
import random

import pytest

from longstraw.engine.decode import capture
from longstraw.engine.decode.responses import Start
from longstraw.engine.decode.sample import sample
from longstraw.engine.decode.sampling import Sampling
from longstraw.engine.span import Span, no_progress
from longstraw.engine.verify.admission import attach
from longstraw.specs.placement import TierBudget
from longstraw.specs.tiles import DECODE_BLOCK
from tests import call_trees
from tests.operators import Mirrored
from tests.tiny import random_ids, relative_error, take_gradient, tiny_model

SAMPLING = Sampling(30, end_tokens=tuple(range(20)))


def starts_of(model, lengths=(0, 5, 30)):
    attached = attach(model)
    spans = [Span(attached, random_ids(length).to(model.device), 8, 16, False) for length in lengths]
    for span in spans:
        span.read(no_progress)
    return [Start(span, 50, 10 * number + key) for number, span in enumerate(spans) for key in range(6)]


def assert_same(found, wanted):
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours.ids == theirs.ids and ours.logprobs == pytest.approx(theirs.logprobs, abs=2e-4)


@pytest.mark.default_cases("gemma2-stand_in", "qwen3_5_text-stand_in", "glm_moe_dsa-stand_in")
@pytest.mark.parametrize("device", ["stand_in", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "qwen3_5_text", "glm_moe_dsa"])
def test_captured_steps_sample_the_same_as_rows_end_and_begin(family, device, monkeypatch, request):
    if device == "stand_in":
        request.getfixturevalue(device)
    monkeypatch.setitem(DECODE_BLOCK, True, 16)
    dense = {"first_k_dense_replace": 4} if family == "glm_moe_dsa" else {}  # in float32, routed experts wait
    model, passes, steps = tiny_model(family, lora=True, **dense).cuda(), [], []
    starts = starts_of(model)
    wanted = sample(starts, SAMPLING, 8, no_progress)
    model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
    assert_same(sample(starts, SAMPLING, 8, steps.append, captures=True), wanted)
    assert len({len(response.ids) for response in wanted}) > 2 and len(passes) < len(steps) / 2


@pytest.mark.parametrize("fault", ["waits", "differs"])
def test_a_graph_that_cannot_be_recorded_or_is_wrong_gives_way_to_plain_steps(fault, stand_in, monkeypatch):
    record = capture.record_graph

    def record_wrongly(step, device):
        replay = record(step, device)
        return lambda: tuple(tensor.flip(0) for tensor in replay())

    monkeypatch.setattr(capture, "record_graph", pytest.fail if fault == "waits" else record_wrongly)
    model = tiny_model("qwen3_5_text").cuda()
    starts = starts_of(model)
    wanted = sample(starts, SAMPLING, 8, no_progress)
    if fault == "waits":
        model.lm_head.register_forward_hook(lambda _, __, logits: logits.sum().item() and None)
    with pytest.warns(UserWarning, match="without CUDA graphs"):
        assert_same(sample(starts, SAMPLING, 8, no_progress, captures=True), wanted)


def test_ranks_that_share_a_prompt_record_their_graphs_at_the_same_steps(monkeypatch):
    monkeypatch.setitem(DECODE_BLOCK, False, 4)
    monkeypatch.setattr(capture.CapturedSteps, "run", lambda _, batch, step: shapes.append(batch.shape) or step())
    model, by_rank = tiny_model(), []
    for rank in range(2):
        shapes, starts = [], starts_of(model, lengths=[0])
        starts[0].parent.model.cp_group = Mirrored(rank)
        lengths = iter([3, 40, 9, 25, 5, 31] * 40)
        monkeypatch.setattr(Sampling, "ends", lambda _, ids, lengths=lengths: len(ids) >= next(lengths))
        sample(starts, Sampling(40), 6, no_progress, captures=True)
        by_rank.append([(shape.batch, shape.most_blocks, shape.extent) for shape in shapes])
    assert by_rank[0] == by_rank[1] and len(set(by_rank[0])) > 2


@pytest.mark.default_cases("qwen3_5_text-stand_in")
@pytest.mark.parametrize("device", ["stand_in", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("family", call_trees.KINDS)
def test_episodes_decode_in_graphs_and_have_the_gradient_of_plain_autograd(family, device, monkeypatch, request):
    if device == "stand_in":
        request.getfixturevalue(device)
    monkeypatch.setitem(DECODE_BLOCK, True, 16)
    dense = {"first_k_dense_replace": 4} if family == "glm_moe_dsa" else {}
    model, recorded, record = tiny_model(family, lora=True, **dense), [], capture.record_graph
    monkeypatch.setattr(capture, "record_graph", lambda *given: recorded.append(1) or record(*given))
    on_gpu = copy.deepcopy(model).cuda()
    index = call_trees.index_of(
        on_gpu, cuda_graphs=True, tier_budget=TierBudget(0.5, None, 10**8), sampling_bytes=10**8
    )
    played = call_trees.play(random.Random(0), index, 2, 3, 2, 32, call_trees.HISTORIES["branched"])
    branches, calls = call_trees.as_branches(played)
    wanted = call_trees.stock(model, calls)
    call_trees.weighted(range(len(wanted)), wanted).backward()
    assert recorded and relative_error(call_trees.engine_gradient(on_gpu, index, branches), take_gradient(model)) < 1e-3
