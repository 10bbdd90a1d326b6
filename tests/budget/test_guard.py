from contextlib import nullcontext
from itertools import count

import pytest
import torch

from longstraw import UserError
from longstraw.attention.dense.cpu import CpuFlash
from longstraw.config.units import GIB
from longstraw.engine.batch import PromptBatch
from longstraw.engine.verify import admission
from longstraw.models.load import prepare
from longstraw.state import gauges
from tests.tiny import read_rows, relative_error, saved, tiny_model, varied, write_rows


def fail_at(monkeypatch, method, calls):
    """Make those calls of the attention kernel run out of memory. Returns the counter of calls."""
    counter, original = count(), getattr(CpuFlash, method)

    def failing(kernel, *arguments):
        if next(counter) in calls:
            torch.empty(2**60)
        return original(kernel, *arguments)

    monkeypatch.setattr(CpuFlash, method, failing)
    monkeypatch.setattr(admission, "require_agreement", lambda *_: None)  # its calls come before any step
    return counter


def test_waves_and_blocks_change_a_run_only_by_rounding(train, step_gradients):
    whole, pieces = train(num_steps=1)[1], train(num_steps=1, sample_batch_size=3, replay_batch_size=1)[1]
    assert (whole.config.sample_batch_size, whole.config.replay_batch_size) == (4, 4)
    assert read_rows(pieces.output_dir / "samples.jsonl") == read_rows(whole.output_dir / "samples.jsonl")
    assert relative_error(*step_gradients) < 1e-5


@pytest.mark.default_cases("forward-two prompts")
@pytest.mark.parametrize(
    "settings",
    [
        {"prompts_per_step": 2, "beta": 0.1},
        {"prompts_per_step": 2, "beta": 0.1, "scale_rewards": "batch", "capsule_ratio": 0},
        {"num_iterations": 2, "lora_rank": 0, "chunk_size": 16, "max_completion_length": 12},
    ],
    ids=["two prompts", "collected first", "two iterations"],
)
@pytest.mark.parametrize("method", ["forward", "backward"])
def test_a_step_that_runs_out_anywhere_is_redone_with_the_same_gradient(
    train, step_gradients, monkeypatch, capsys, method, settings
):
    settings = {"model_name": saved(tiny_model("qwen3_5_text")), "learning_rate": 1e-4, **settings}
    train(num_steps=1, **{**settings, "num_iterations": 1})  # the kernel's one check is now behind us
    step_gradients.clear()
    with monkeypatch.context() as patch:
        counter = fail_at(patch, method, ())
        wanted = read_rows(train(**settings)[1].output_dir / "metrics.jsonl")
    wanted_gradients, calls = torch.cat(step_gradients), next(counter)
    for call in range(calls - 1, 2, -calls // 3):
        step_gradients.clear()
        rewarded = []
        with monkeypatch.context() as patch:
            fail_at(patch, method, {call})
            _, result = train(
                lambda completion_ids, seen=rewarded: seen.append(1) or varied(completion_ids), **settings
            )
        last = read_rows(result.output_dir / "metrics.jsonl")[-1]
        assert (last["memory/redone"], last["chunk_size"], last["num_tokens"]) == (1, 8, wanted[-1]["num_tokens"])
        assert relative_error(torch.cat(step_gradients), wanted_gradients) < 1e-3
        assert len(rewarded) == 2 * settings.get("prompts_per_step", 1) // settings.get("num_iterations", 1)
        assert "Doing this again with chunk_size 8" in capsys.readouterr().err


def test_a_16_bit_gradient_is_not_counted_twice(train, step_gradients, monkeypatch):
    settings = {"dtype": "bfloat16", "lora_rank": 0, "num_steps": 1, "max_grad_norm": 0, "chunk_size": 8}
    settings |= {"sample_batch_size": 1, "replay_batch_size": 1}
    train(**settings)
    with monkeypatch.context() as patch:
        counter = fail_at(patch, "backward", ())
        train(**settings)
    fail_at(monkeypatch, "backward", {next(counter) - 1})
    train(**settings)
    assert relative_error(*step_gradients[1:]) < 0.02


def test_a_redone_float16_step_with_an_untrained_group_does_not_overflow(train, monkeypatch, tmp_path):
    responses = {"responses": [[5, 6, 7, 8] * 30, [7, 8, 9, 9] * 30] * 4, "rewards": [1, 0] * 4}
    rows = [{"prompt": f"{letter} " * 60, **responses, "truncated": [letter == "b"] * 8} for letter in "abcd"]
    settings = {"train_data": write_rows(tmp_path / "given.jsonl", rows), "shuffle_dataset": False, "lora_rank": 0}
    settings |= {"dtype": "float16", "chunk_size": 128, "max_completion_length": 128, "prompts_per_step": 4}
    sweep, calls = PromptBatch.sweep, count()

    def failing(batch, number):
        if next(calls) == 3:
            raise MemoryError
        sweep(batch, number)

    monkeypatch.setattr(PromptBatch, "sweep", failing)
    _, result = train(None, num_steps=1, mask_truncated_completions=True, **settings)
    (step,) = read_rows(result.output_dir / "metrics.jsonl")
    assert (step["memory/redone"], step["skipped_steps"]) == (1, 0)


def test_when_nothing_can_shrink_the_weights_are_unchanged(train, monkeypatch):
    train(num_steps=1)
    model = tiny_model()
    fail_at(monkeypatch, "backward", range(10**6))
    with pytest.raises(UserError, match=r"ran out of memory .* no size can shrink further"):
        train(model=model, lora_rank=0)
    torch.testing.assert_close(model.state_dict(), tiny_model().state_dict(), rtol=0, atol=0)
    assert not any(module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize(
    ("share", "thresholds", "warnings", "redone"),
    [
        (0.8, {}, 0, 0),
        (0.92, {}, 1, 0),
        (0.97, {}, 1, 1),
        (0.6, {"memory_warn_threshold": 0.5}, 1, 0),
        (0.8, {"memory_warn_threshold": 0.5, "memory_critical_threshold": 0.7}, 1, 1),
    ],
)
def test_the_guard_warns_at_one_threshold_and_acts_at_the_other(
    train, monkeypatch, capsys, share, thresholds, warnings, redone
):
    model, longest = tiny_model(), [0]
    model.model.embed_tokens.register_forward_hook(lambda _, ids, __: longest.append(ids[0].size(1)))
    monkeypatch.setattr(gauges, "peak_bytes", lambda _: 0)
    monkeypatch.setattr(gauges, "free_bytes", lambda _: 100 * GIB)
    monkeypatch.setattr(gauges, "used_bytes", lambda _: int(10 * GIB * (share if longest[-1] > 8 else 0.1)))
    _, result = train(model=model, memory_budget="10GiB", **thresholds)
    assert capsys.readouterr().err.count(f"{share:.0%} of memory_budget") == warnings
    assert read_rows(result.output_dir / "metrics.jsonl")[-1]["memory/redone"] == redone


def test_a_peak_between_two_readings_is_seen(train, monkeypatch):
    model, peaks = tiny_model(), [GIB]
    model.lm_head.register_forward_hook(lambda *_: peaks.append(2 * GIB))
    admission.attach(model)
    del peaks[1:]  # those of the check on attaching
    monkeypatch.setattr(gauges, "used_bytes", lambda _: GIB)
    monkeypatch.setattr(gauges, "peak_bytes", lambda _: peaks[-1])
    _, result = train(model=model, lora_rank=0, memory_budget="2GiB")
    assert read_rows(result.output_dir / "metrics.jsonl")[-1]["memory/redone"] == 1


def test_an_evaluation_that_runs_out_is_redone(train, settings_for_tiny, monkeypatch):
    wanted = train(eval_data=settings_for_tiny["train_data"], num_steps=1)[1]
    fail_at(monkeypatch, "forward", {20})
    found = train(eval_data=settings_for_tiny["train_data"], num_steps=1)[1]
    assert found.reward_before == wanted.reward_before
    assert read_rows(found.output_dir / "metrics.jsonl")[0]["memory/redone"] == 1


def test_running_out_while_loading_is_one_message(train, monkeypatch):
    monkeypatch.setattr(prepare, "add_lora", lambda *_: torch.empty(2**60))
    with pytest.raises(UserError, match="ran out of memory"):
        train()


@pytest.mark.parametrize("kept", [False, True])
def test_memory_that_a_reward_takes_is_named(train, monkeypatch, capsys, kept):
    taken = [GIB]
    monkeypatch.setattr(gauges, "used_bytes", lambda _: taken[-1] if kept else GIB)
    monkeypatch.setattr(gauges, "peak_bytes", lambda _: taken[-1])

    def hungry(completion_ids, trainer_state):
        taken.append(3 * GIB if trainer_state.global_step else GIB)
        return varied(completion_ids)

    with pytest.raises(UserError, match="held outside the step") if kept else nullcontext():
        train(hungry, memory_budget="2GiB")
    said = capsys.readouterr().err
    assert "peaked at 3.00 GiB in the phase 'reward'" in said and "Doing this again" not in said
