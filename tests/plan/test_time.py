"""The planner's choice by time, and its counts against what the engine really runs."""

from dataclasses import replace

import pytest
import torch

import longstraw
from longstraw import LongStrawConfig, UserError
from longstraw.budget.fitting import fit_job
from longstraw.engine.decode.responses import Start
from longstraw.engine.decode.sample import sample
from longstraw.engine.decode.sampling import Sampling
from longstraw.engine.tree import PromptTree
from longstraw.engine.tree_settings import TreeSettings
from longstraw.engine.verify.admission import attach
from longstraw.models.load.source import find_source
from longstraw.plan.budget import PlannedSizing
from longstraw.plan.costs.decoding import token_work
from longstraw.plan.costs.work import step_seconds, step_work
from tests.operators import WAITING, Mirrored, Operators
from tests.tiny import qwen_27b, random_ids, read_rows, saved, tiny_model, write_rows

KINDS = ["llama", "qwen3", "qwen3_5_text", "glm_moe_dsa"]


def sizing_of(model_name, tokens, **settings):
    config = LongStrawConfig(model_name=model_name, **settings)
    source = find_source(config, None, with_weights=False)
    return fit_job(source.settled(config), source, None, tokens)


@pytest.mark.parametrize("merge_lora", [False, True])
@pytest.mark.parametrize("family", KINDS)
def test_a_tokens_operators_and_syncs_are_counted_as_the_decoder_runs_them(family, merge_lora, monkeypatch):
    sizing = sizing_of(saved(tiny_model(family)), 41, dtype="float32", merge_lora=merge_lora, max_completion_length=6)
    planned = token_work(sizing.job, sizing.sizes, rows=4, prompts=1)
    span = PromptTree(attach(tiny_model(family, lora=True)), TreeSettings(8, 16, 8)).read(
        random_ids(40), keeps_gradient=False
    )
    transfers, to_list = [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: transfers.append(1) or to_list(tensor))
    with Operators() as operators:
        sample([Start(span, 50, key) for key in range(4)], Sampling(6), 4, operators.mark, merge_lora)
    calls = operators.by_token[-1]
    assert planned.operations == pytest.approx(len(calls), rel=0.1)
    assert planned.syncs == len(transfers) // 6 + sum(op in WAITING for op, _ in calls) == 1


@pytest.mark.parametrize("recompute_layers", [False, True])
@pytest.mark.parametrize("family", KINDS)
def test_a_chunks_operators_and_collectives_are_counted_as_the_engine_runs_them(family, recompute_layers):
    sizes = {"chunk_size": 16, "kept_tokens": 0, "keep_attention": False, "recompute_layers": recompute_layers}
    sizing = sizing_of(saved(tiny_model(family)), 65, dtype="float32", num_gpus=2, data_parallel_size=1, **sizes)
    planned = step_work(sizing.job, sizing.sizes)
    model = attach(tiny_model(family, lora=True))
    group = model.cp_group = Mirrored()
    tree = PromptTree(model, TreeSettings(16, sizing.sizes.page_size, 16, recomputes_layers=recompute_layers))

    def assert_as_planned(work, run, tolerance):
        group.collectives = 0
        with Operators() as operators:
            result = run()
        assert work.collectives == pytest.approx(group.collectives, rel=tolerance)
        assert work.operations == pytest.approx(len(operators.calls), rel=tolerance)
        return result

    span = assert_as_planned(planned["read"], lambda: tree.read(random_ids(64), keeps_gradient=True), 0.3)
    tree.replay(span, 50, [random_ids(4)], 1.0).logprobs.sum().backward()
    assert_as_planned(planned["sweep"], lambda: tree.sweep(span), 0.3)
    group.collectives = 0
    tree.sample([Start(span, 50, 0)], Sampling(5), 1)
    assert token_work(sizing.job, sizing.sizes, 1, 1).collectives == group.collectives / 5


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("keep_attention", [False, True])
def test_the_bytes_that_a_step_moves_are_those_of_the_plan(family, keep_attention, train, tmp_path):
    lengths = {"min_completion_length": 40, "max_completion_length": 40, "num_generations": 3, "prompts_per_step": 1}
    settings = {"chunk_size": 16, "capsule_ratio": 0.3, "keep_attention": keep_attention, "kept_tokens": 0, **lengths}
    name = saved(tiny_model(family))
    rows = write_rows(tmp_path / "long.jsonl", [{"prompt": "a" * 450}])
    _, result = train(model_name=name, train_data=str(rows), num_steps=1, **settings)
    sizing = sizing_of(name, 451, dtype="float32", **settings)
    planned = sum(work.moved_bytes for work in step_work(sizing.job, sizing.sizes).values())
    assert planned == pytest.approx(read_rows(result.output_dir / "metrics.jsonl")[0]["memory/moved_bytes"], rel=0.1)


@pytest.fixture
def large():
    qwen_27b().save_pretrained("large")
    return {"model_name": "large", "device": "H100", "max_completion_length": 4096}


def test_no_size_that_is_set_by_hand_is_much_faster(large):
    chosen = sizing_of(tokens=126_976, **large)
    rates = chosen.machine.assumed_rates
    assert chosen.sizes.recompute_layers and chosen.sizes.keep_attention and chosen.sizes.chunk_size >= 2048
    by_hand = {
        "chunk_size": [256, 1000, 2048, 3000, 5000],
        "replay_tokens": [1024, 8192],
        "sample_batch_size": [4, 16],
        "kept_tokens": [4096],
        "recompute_layers": [False],
        "keep_attention": [False],
    }
    for name, values in by_hand.items():
        for value in values:
            other = PlannedSizing(replace(chosen.job, config=chosen.config.updated({name: value})), chosen.machine)
            if other.fits:
                assert step_seconds(chosen.job, chosen.sizes, rates) < 1.05 * step_seconds(
                    other.job, other.sizes, rates
                )


def test_a_plan_shows_its_batch_its_state_its_bottleneck_and_what_would_help(large):
    plan = longstraw.plan_run(max_context_length=131_072, chunk_size=128, **large)
    assert plan.batch["responses_per_prompt"] == 8 and plan.state_parts["pages"] == 126_975 * 65_536
    assert plan.phases["sample"].moved_bytes <= plan.state_parts["pages"]  # they cross the bus once, if at all
    assert plan.bottleneck["phase"] == "sweep" and plan.advice["settings"] == {"chunk_size": "auto"}
    assert "would help most: --chunk_size auto" in str(plan) and "Batch: 1 x 8 responses of 4,096" in str(plan)


def test_the_layout_is_chosen_unless_it_is_set(large):
    settings = {"tokens": 8000, "num_gpus": 2, "prompts_per_step": 8, **large}
    assert sizing_of(**settings).config.data_parallel_size == 2
    assert sizing_of(**settings, data_parallel_size=1).config.data_parallel_size == 1
    assert not sizing_of(**settings).config.shard_weights
    assert sizing_of(**settings | {"device": "L40S", "prompts_per_step": 1}).config.shard_weights


def test_any_gpu_is_planned_for_by_its_figures(large):
    figures = {"memory_gib": 79.6, "tflops": 989, "fp32_tflops": 67, "memory_gb_per_second": 3350}
    named, given, larger = (
        sizing_of(tokens=8000, **large | changes).machine
        for changes in (
            {},
            {"device": "auto", "gpu_figures": {**figures, "link_gb_per_second": 48, "nvlink_gb_per_second": 450}},
            {"gpu_figures": {"memory_gib": 94}},
        )
    )
    assert replace(given, name=named.name) == named and larger.device_bytes > named.device_bytes
    for wrong, message in (
        ({"tflops": 100}, "needs memory_gib and"),
        ({"speed": 1}, "none of"),
        ({"tflops": "x"}, "above"),
    ):
        with pytest.raises(UserError, match=message):
            longstraw.plan_run(**large | {"device": "auto", "gpu_figures": wrong})
