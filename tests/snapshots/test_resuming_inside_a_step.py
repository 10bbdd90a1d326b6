"""A step that is killed anywhere goes on from its snapshot, and ends as if it never had been."""

import json
import time
from contextlib import suppress
from pathlib import Path

import pytest

from longstraw.engine.span import Span
from longstraw.snapshots import files
from tests import supervised
from tests.episodes import Run, add, save_calling_model, shout
from tests.interrupting import Killed, at_rests, count_rests, kill_at, restored_tokens, run_with_kills, trainer_of
from tests.layouts import DOCUMENT, gradient, job
from tests.pairs import PAIRS, TAUGHT
from tests.runs import outcome
from tests.tiny import NEWEST_KINDS, read_rows, relative_error, saved, tiny_model, write_rows

LEAN = {"recompute_layers": True, "keep_attention": True, "kept_tokens": 0}
SAMPLING = {"min_completion_length": 9, "max_completion_length": 30, "sample_batch_size": 4, "num_steps": 1}
GRPO = {
    "hybrid on disk": ("qwen", {**LEAN, **SAMPLING, "capsule_ratio": 0.3, "beta": 0.1, "replay_batch_size": 2}),
    "sampled sweep and sparse sampling": (
        "llama",
        {"gradient": "sampled", "sweep_share": 0.5, "sparse_sampling_tokens": 128, "train_data": "long.jsonl"},
    ),
    "all weights in bfloat16": ("llama", {"lora_rank": 0, "dtype": "bfloat16", "repetition_penalty": 1.3, **SAMPLING}),
    "collected first": ("llama", {"beta": 0.1, "scale_rewards": "batch", "num_iterations": 2}),
    "long responses": ("glm", {"chunk_size": 8, "replay_tokens": 8, **SAMPLING, "prompts_per_step": 2}),
    "filtered": ("llama", {"filter_groups": "reward", "num_generations": 2, "max_completion_length": 1}),
    "more draws": ("llama", {"max_extra_generations": 4, "num_generations": 2, "max_completion_length": 1}),
    "float16": ("gpt-oss", {"dtype": "float16", **SAMPLING}),
    "detached": ("qwen", {"gradient": "detached", **SAMPLING}),
    **{kind: (kind, {**LEAN, **SAMPLING, "prompts_per_step": 2, "capsule_ratio": 0.5}) for kind in NEWEST_KINDS},
}


def require_same_after_kills(train, kills):
    """Returns the number of kills in each phase."""
    rests = count_rests(lambda: train("whole"))
    phases = run_with_kills(lambda: train("cut"), stride=rests // kills)
    found, wanted = outcome("cut"), outcome("whole")
    for ours, theirs in zip(found["metrics"], wanted["metrics"], strict=True):
        assert ours == theirs
    assert found == wanted
    assert any(restored_tokens("cut")) and not any(restored_tokens("whole"))
    assert not [*Path("cut").glob("snapshot-*"), *Path("cut").glob("set-aside")]
    return phases


@pytest.mark.default_cases("hybrid on disk", "sampled sweep and sparse sampling", "collected first", "deepseek_v4")
@pytest.mark.parametrize("case", GRPO)
def test_grpo_ends_bit_for_bit(case):
    model, changes = GRPO[case]
    write_rows(Path("long.jsonl"), [{"prompt": f"{number} {DOCUMENT * 3}"} for number in range(4)])
    settings = job(model, **{"num_steps": 2, **changes})
    is_first = case == "hybrid on disk"
    phases = require_same_after_kills(trainer_of(settings), kills=10 if is_first else 5)
    assert not is_first or phases.keys() >= {"read", "sample", "reference", "replay", "sweep"}


@pytest.mark.parametrize("objective", ["sft", "balanced pretrain", "dpo", "distill"])
def test_every_other_objective_ends_bit_for_bit(objective, model_folder):
    settings = {"model_name": str(model_folder), "device": "cpu", "dtype": "float32", "chunk_size": 16, "num_steps": 1}
    if objective == "sft":
        settings = supervised.job("sft", chunk_size=8, replay_tokens=40, num_steps=1)
    elif objective == "balanced pretrain":
        balanced = {"model_name": supervised.causal("qwen3_moe"), "balancing_weight": 0.5, "lora_rank": 0}
        settings = supervised.job("pretrain", **balanced, chunk_size=8, replay_tokens=8, num_steps=1)
    elif objective == "dpo":
        settings |= {"objective": "dpo", "train_data": str(write_rows(Path("pairs.jsonl"), PAIRS))}
        settings |= {"prompts_per_step": 6, "replay_tokens": 40, "num_steps": 2, "learning_rate": 1e-2}
    else:
        teacher = saved(tiny_model("qwen3_5_text", hidden_size=48), "teacher")
        settings |= {"objective": "distill", "train_data": str(write_rows(Path("taught.jsonl"), TAUGHT))}
        settings |= {"teacher_model_name": teacher, "prompts_per_step": 4, "max_completion_length": 12}
        settings |= {"num_generations": 3, "replay_batch_size": 2}
    require_same_after_kills(trainer_of(settings), kills=4)


@pytest.mark.default_cases("qwen3_5_text-changes0")
@pytest.mark.parametrize(
    "changes", [{}, {"num_iterations": 2, "num_steps": 2, "importance_sampling_level": "sequence"}]
)
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_episodes_end_with_the_same_gradient(family, changes):
    folder = save_calling_model(Path("model"), family)
    settings = {"tools": [add, shout], "prompts_per_step": 2, "sample_batch_size": 4, "beta": 0.1, "resume": True}
    settings |= {"chunk_size": 32, "replay_tokens": 64, "max_completion_length": 150, **changes}
    rests = count_rests(lambda: Run(folder, output_dir="whole", **settings))
    steps = changes.get("num_steps", 1)
    phases = run_with_kills(lambda: Run(folder, output_dir="cut", **settings), stride=rests // (7 * steps))
    assert phases.keys() >= {"read", "reference", "sweep"}
    assert read_rows(Path("cut/samples.jsonl")) == read_rows(Path("whole/samples.jsonl"))
    assert relative_error(gradient("cut", steps), gradient("whole", steps)) < 1e-4
    found, wanted = (read_rows(Path(run) / "metrics.jsonl")[-1] for run in ("cut", "whole"))
    assert found["tokens/restored"] > 0 and not Path("cut/set-aside").exists()
    assert found["entropy"] == pytest.approx(wanted["entropy"], rel=1e-4)


@pytest.mark.default_cases("2")
@pytest.mark.parametrize("chunks_swept", [1, 2, 3, 4])
def test_a_sweep_of_an_episode_goes_on_from_between_two_turns(monkeypatch, chunks_swept):
    """The recurrent state is known only between chunks, so the turn before the cursor is replayed on a cut."""
    folder = save_calling_model(Path("model"), "qwen3_5_text")
    settings = {"tools": [add, shout], "prompts_per_step": 1, "resume": True, "chunk_size": 32, "replay_tokens": 64}
    settings["max_completion_length"] = 300
    lengths, last_rests, sweep = [], [], Span.sweep
    monkeypatch.setattr(Span, "sweep", lambda span, *args: lengths.append(len(span.ids)) or sweep(span, *args))

    def act(number, phase):
        if len(last_rests) == chunks_swept:
            raise Killed(phase)
        if phase == "sweep" and lengths[-1] > 200:
            last_rests.append(number)

    with pytest.raises(Killed), at_rests(last_rests.__contains__, act):
        Run(folder, output_dir="cut", **settings)
    for run in ("cut", "whole"):
        Run(folder, output_dir=run, **settings)
    assert restored_tokens("cut")[0] > 0 and not Path("cut/set-aside").exists()
    assert relative_error(gradient("cut"), gradient("whole")) < 1e-4


def test_a_resumed_step_computes_only_the_chunks_after_its_snapshot(monkeypatch):
    chunks, compute = [], Span._compute_state
    monkeypatch.setattr(Span, "_compute_state", lambda *args: chunks.append(args[1]) or compute(*args))
    train = trainer_of(job("qwen", num_steps=1, prompts_per_step=1, kept_tokens=0))
    with at_rests(lambda _: False) as rests:
        train("whole")
    in_check_of_model, in_step = chunks[:-10], chunks[-10:]
    assert in_step == [0, 16, 32, 48, 64, 64, 48, 32, 16, 0]

    with pytest.raises(Killed), at_rests({rests[0] - 3}.__contains__, kill_at(rests[0] - 1)):
        train("cut")
    chunks.clear()
    train("cut")
    assert chunks == in_check_of_model + in_step[-3:]
    (line,) = read_rows(Path("cut/metrics.jsonl"))
    assert line["tokens/restored"] == line["tokens/read"] + line["tokens/swept"] - 3 * 16


def test_a_slow_disk_tears_no_gradient(monkeypatch):
    """The sweep goes on while a snapshot is written, and adds to the very pages that it has yet to copy."""
    train = trainer_of(job("llama", num_steps=1, prompts_per_step=1, kept_tokens=0, capsule_ratio=0.5, chunk_size=4))
    rests, append = count_rests(lambda: train("whole")), files._append

    def slowly(part, *arguments):
        time.sleep(0 if part.is_volatile else 0.05)
        append(part, *arguments)

    monkeypatch.setattr(files, "_append", slowly)
    with pytest.raises(Killed), at_rests({rests - 8}.__contains__, kill_at(rests - 4)):
        train("cut")
    train("cut")
    assert outcome("cut") == outcome("whole") and any(restored_tokens("cut"))


def test_a_snapshot_writes_only_what_has_changed():
    train, names = trainer_of(job("llama", num_steps=1, prompts_per_step=1, chunk_size=2, kept_tokens=0)), []

    def note_first_page(number, phase):
        for path in Path("run").glob("snapshot-*/rank-0/manifest-*.json"):
            parts = [record["parts"] for record in json.loads(path.read_text())["records"].values()]
            names.extend(own["page/0/0"][0] for own in parts if "page/0/0" in own)

    def act(number, phase):
        if number > 20 and number % 10 == 9:  # the last snapshot is durable by now, or the one before it
            with suppress(FileNotFoundError):
                note_first_page(number, phase)

    with at_rests(lambda number: number % 10 == 0 and number >= 20, act):
        train("run")
    assert len(names) > 2 and len(set(names)) == 1
