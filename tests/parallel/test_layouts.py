"""Every layout gives the run that one process does. torchrun starts the ranks once for several jobs."""

import json
from itertools import product
from pathlib import Path

import pytest

from longstraw.models.support import FAMILIES
from longstraw.specs.parallel_layout import LAYOUT_SETTINGS
from tests import supervised
from tests.layouts import gradient, job, require_same_run, train, train_on_ranks
from tests.tiny import NEWEST_KINDS, read_rows, relative_error

SHARDED, EXPERTS, FULL = {"shard_weights": True}, {"expert_parallel": True}, {"lora_rank": 0}
DATA_PARALLEL = {"data_parallel_size": 2}
LEAN = {"recompute_layers": True, "keep_attention": True}
LONG_RESPONSES = {"chunk_size": 4, "max_completion_length": 6, "replay_tokens": 4, "prompts_per_step": 2}
# Groups of two short responses often have equal rewards.
RECIPE = {"filter_groups": "reward", "steps_per_generation": 2, "num_generations": 2, "max_completion_length": 1}
TWO_STEPS, SCORED = {"num_steps": 2}, {"eval_data": "rows.jsonl"}
ONE_STEP = {**FULL, "num_steps": 1, "prompts_per_step": 3}
CASES = {
    2: [
        ("llama", {**LEAN, **TWO_STEPS, **SCORED, "capsule_ratio": 0.0, "beta": 0.1, "stop_strings": ["e"]}),
        ("llama", {**DATA_PARALLEL, **SHARDED, **FULL, "beta": 0.1, "scale_rewards": "batch", "num_iterations": 2}),
        ("llama", {**DATA_PARALLEL, **RECIPE}),
        ("qwen-moe", {**EXPERTS, **LEAN, **TWO_STEPS, "gradient": "sampled", "sweep_share": 0.5}),
        ("glm", {**SHARDED, **FULL, **LEAN, **LONG_RESPONSES, "sample_batch_size": 4, "num_steps": 1}),
        ("glm", {**DATA_PARALLEL, **EXPERTS, **SHARDED, **LEAN, **TWO_STEPS, **SCORED, "max_extra_generations": 2}),
        *((family, ONE_STEP) for family in ("nemotron_h", "qwen4_text", "deepseek_v4")),
    ],
    3: [
        ("glm", {**SHARDED, **EXPERTS, **FULL}),
        ("qwen", {**FULL, "num_steps": 1}),
        *((family, {**ONE_STEP, **LEAN, **SHARDED, **LONG_RESPONSES}) for family in NEWEST_KINDS),
        ("gpt-oss", {**FULL, **LONG_RESPONSES, "num_steps": 1}),
    ],
    4: [("qwen-moe", {**DATA_PARALLEL, **SHARDED, **EXPERTS, **FULL, "num_steps": 2})],
}


def compare(ranks, cases):
    jobs = [job(model, **changes, output_dir=f"run-{ranks}-{i}") for i, (model, changes) in enumerate(cases)]
    train_on_ranks(ranks, jobs)
    alone, errors = {}, []
    for settings in jobs:
        run = Path(settings["output_dir"])
        own = {name: value for name, value in settings.items() if name not in (*LAYOUT_SETTINGS, "output_dir")}
        wanted = alone[json.dumps(own)] = alone.get(json.dumps(own)) or train({**own, "output_dir": f"{run}-alone"})
        errors.append(require_same_run(run, wanted))
        if "eval_data" in settings:
            assert read_rows(run / "generations.jsonl") == read_rows(wanted / "generations.jsonl")
        ours, theirs = (read_rows(folder / "metrics.jsonl")[0] for folder in (run, wanted))
        state, weights = (
            ours[name] / theirs[name] for name in ("memory/state_bytes_per_rank", "memory/weight_bytes_per_rank")
        )
        is_paged = "qwen" not in settings["model_name"] and settings["model_name"] not in NEWEST_KINDS
        if is_paged and settings["chunk_size"] > 4:
            assert state <= settings.get("data_parallel_size", 1) / ranks + 0.1
        is_divisible = settings["model_name"] not in NEWEST_KINDS  # most of their tiny weights are not, by 3
        if settings.get("shard_weights") and not settings["lora_rank"] and is_divisible:
            assert weights <= 1 / ranks + 0.1
        if settings.get("shard_weights") or settings.get("expert_parallel"):
            gathers, rounds = zip(*json.loads((run / "tokens-0.json").read_text()), strict=True)
            assert set(rounds[1:]) == {1}  # the first token shows what the others will need
            assert not any(gathers) or settings["data_parallel_size"] > 1  # another replica may be reading
        print(f"{ranks} ranks {run}: error {errors[-1]:.1e}, state {state:.0%}, weights {weights:.0%}")
    print(f"{ranks} ranks, {len(cases)} jobs: the largest error is {max(errors):.1e}")


@pytest.mark.default_cases("2 ranks")
@pytest.mark.parametrize("ranks", CASES, ids="{} ranks".format)
def test_some_layouts_give_the_run_of_one_process(ranks):
    compare(ranks, CASES[ranks])


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", ["llama", "qwen", "qwen-moe", "glm"])
@pytest.mark.parametrize("ranks", CASES)
def test_every_layout_gives_the_run_of_one_process(ranks, model):
    dp_sizes = [{"data_parallel_size": count} for count in range(1, ranks + 1) if ranks % count == 0]
    experts = [{}, EXPERTS] if model in ("qwen-moe", "glm") else [{}]
    choices = product(dp_sizes, ({}, SHARDED), experts, ({}, FULL))
    compare(ranks, [(model, a | b | c | d) for a, b, c, d in choices])


@pytest.mark.exhaustive
def test_every_family_decodes_with_sharded_weights_and_experts_that_the_ranks_do_not_divide_evenly():
    settings = {**SHARDED, "num_steps": 1, "prompts_per_step": 3}
    compare(3, [("uneven", settings | FULL), ("uneven", settings | {"data_parallel_size": 3})])
    compare(2, [(family, settings) for family in FAMILIES])


@pytest.mark.default_cases("sft-mlm")
@pytest.mark.parametrize("objectives", [("sft", "mlm"), ("pretrain", "diffusion")], ids="-".join)
def test_every_objective_gives_the_run_of_one_process_on_two_ranks(objectives):
    balanced = {"model_name": supervised.causal("qwen3_moe"), "balancing_weight": 0.5, "lora_rank": 0, "chunk_size": 30}
    averaged = {"ema_decay": 0.5, "use_ema": True, "embedding_epochs": 0.5, "max_completion_length": 3}
    cases = [
        ("sft", {**DATA_PARALLEL, "batch_size": 3, "max_completion_length": 3}),
        ("sft", {**balanced, **SHARDED, **EXPERTS, **averaged}),
        ("pretrain", {**DATA_PARALLEL, **balanced, **SHARDED, **averaged}),
        (
            "pretrain",
            {
                "init": "random",
                "batch_size": "auto",
                "prompts_per_step": 4,
                "data_parallel_size": 1,
                "max_completion_length": 3,
            },
        ),
        ("mlm", {}),
        ("diffusion", {"batch_size": 3}),
    ]
    cases = [(name, own) for name, own in cases if name in objectives]
    shared = {"num_steps": 2, "eval_fraction": 0.1, "sample_steps": 2}
    jobs = [supervised.job(name, **shared, **own, output_dir=f"run-{i}") for i, (name, own) in enumerate(cases)]
    train_on_ranks(2, jobs)
    for settings in jobs:
        own = {name: value for name, value in settings.items() if name not in (*LAYOUT_SETTINGS, "output_dir")}
        run, wanted = Path(settings["output_dir"]), train(own)
        require_same_run(run, wanted)
        ours, theirs = ([line["loss"] for line in read_rows(folder / "evals.jsonl")] for folder in (run, wanted))
        assert ours == pytest.approx(theirs, rel=1e-5) and len(ours) == 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sharded_weights_train_in_16_bits_beside_routers_in_32(dtype):
    settings = supervised.job("sft", model_name=job("glm")["model_name"], dtype=dtype, **FULL, chunk_size=32)
    found, wanted = (train(settings | layout) for layout in ({"num_gpus": 2, **SHARDED, **EXPERTS}, {}))
    assert relative_error(gradient(found), gradient(wanted)) < 0.2
