"""Questions under one document, graphs kept from the read, and rows that decode under different prompts."""

import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import longstraw
from longstraw.attention.dense.cpu import CpuFlash
from longstraw.engine.decode.responses import Start
from longstraw.engine.decode.sample import sample
from longstraw.engine.decode.sampling import Sampling
from longstraw.engine.span import Span, no_progress
from longstraw.engine.verify.admission import attach
from longstraw.models.support import FAMILIES
from longstraw.models.targets import add_lora
from tests.tiny import (
    engine_error,
    perturbed,
    random_ids,
    relative_error,
    stock_gradient,
    stock_logprobs,
    take_gradient,
    tiny_model,
    weighted_loss,
)

KINDS = ["llama", "gpt2", "gpt_oss", "qwen3_5_text", "deepseek_v3", "glm_moe_dsa"]
DOCUMENT, QUESTIONS, RESPONSE = random_ids(37), [random_ids(n, seed=n) for n in (1, 5, 11)], random_ids(6, seed=9)


@pytest.mark.default_cases("llama-0", "gpt2-0", "gpt_oss-0", "qwen3_5_text-14", "deepseek_v3-14", "glm_moe_dsa-14")
@pytest.mark.parametrize("kept_tokens", [0, 14])
@pytest.mark.parametrize("family", KINDS)
def test_questions_under_a_document_are_exact(family, kept_tokens):
    model = tiny_model(family)
    with longstraw.read(model, DOCUMENT, 8, page_size=16, kept_tokens=kept_tokens) as document:
        for question in QUESTIONS:
            with document.read(question, kept_tokens=kept_tokens) as prompt:
                weighted_loss(prompt.logprobs(RESPONSE), 0).backward()
                prompt.backward()
        document.backward()
    found = take_gradient(model)
    wanted = sum(stock_gradient(model, torch.cat([DOCUMENT, question]), [RESPONSE]) for question in QUESTIONS)
    assert relative_error(found, wanted) < 1e-4


@pytest.mark.parametrize("sweeps_question", [True, False])
def test_a_question_or_its_document_left_unswept_raises(sweeps_question):
    with pytest.raises(longstraw.UnsweptGradientError), longstraw.read(tiny_model(), DOCUMENT, 8) as document:
        prompt = document.read(QUESTIONS[1])
        prompt.logprobs(RESPONSE).sum().backward()
        (prompt if sweeps_question else document).backward()


@settings(max_examples=8)
@given(kept_tokens=st.integers(0, 40), chunk_size=st.integers(1, 40))
def test_a_kept_chunk_is_computed_once_and_the_gradient_is_the_same(kept_tokens, chunk_size):
    model, tokens = tiny_model("qwen3_5_text", lora=True), []
    attach(model)
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: tokens.append(ids[0].numel()))
    assert engine_error(model, DOCUMENT, [RESPONSE[:1]], kept_tokens=kept_tokens, chunk_size=chunk_size) < 1e-4
    first_kept = min((start for start in range(0, 36, chunk_size) if 36 - start <= kept_tokens), default=36)
    assert sum(tokens[:-1]) == 36 + 1 + first_kept


def test_kept_graphs_are_exact_with_adapted_experts_and_on_disk():
    model = perturbed(add_lora(tiny_model("qwen3_moe"), 4, 6, on_experts=True), 0.05)
    assert engine_error(model, DOCUMENT, [RESPONSE], kept_tokens=20, capsule_ratio=0) < 1e-4


def test_kept_graphs_go_when_the_prompt_closes():
    model, saved = tiny_model(), []
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *given: saved.append(weakref.ref(given[2])))
    with longstraw.read(model, DOCUMENT, 8, kept_tokens=99):
        assert saved[-1]() is not None
    assert saved[-1]() is None


@pytest.mark.parametrize(
    ("family", "by_token"), [*((family, False) for family in FAMILIES), ("llama", True), ("gpt_oss", True)]
)
def test_rows_under_different_prompts_decode_as_each_would_alone(family, by_token, monkeypatch):
    if by_token:  # as CUDA's kernels lay their output out, whatever the queries' layout
        forward = CpuFlash.forward
        monkeypatch.setattr(
            CpuFlash,
            "forward",
            lambda *given: [t.transpose(1, 2).contiguous().transpose(1, 2) for t in forward(*given)],
        )
    model = tiny_model(family)
    attached = attach(model)

    def span(ids, parent=None):
        found = Span(attached, ids, 8, 16, False, parent)
        found.read(no_progress)
        return found

    document = span(DOCUMENT)
    parents = [document, *(span(ids, document) for ids in QUESTIONS), span(DOCUMENT[:0]), span(QUESTIONS[1])]
    starts = [Start(parent, 40 + row, 10 * row + i) for row, parent in enumerate(parents) for i in range(2)]
    responses = sample(starts, Sampling(7, end_tokens=tuple(range(50))), len(starts), no_progress)
    assert len({len(response.ids) for response in responses}) > 2
    for start, response in zip(starts, responses, strict=True):
        prompt = torch.cat([*(each.ids for each in start.parent.lineage), torch.tensor([start.last_token])])
        wanted = stock_logprobs(model, prompt, torch.tensor(response.ids))
        assert response.logprobs == pytest.approx(wanted.tolist(), abs=2e-4)


def test_each_open_question_may_use_all_of_the_capsule_that_its_document_leaves():
    with longstraw.read(tiny_model(lora=True), random_ids(50), 16, capsule_bytes=120_000, page_size=16) as document:
        questions = [document.read(random_ids(64, seed)) for seed in range(4)]
        assert document.usage.peak_bytes == {"device": document.state_bytes + 4 * 64 * 384}
        assert {question.state_bytes for question in questions} == {document.state_bytes + 64 * 384}
