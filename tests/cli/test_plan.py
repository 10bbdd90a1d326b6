import json
import shutil

import psutil
import pytest
from torch.utils.flop_counter import FlopCounterMode

import longstraw
from longstraw.cli.main import main
from longstraw.config.units import GIB
from tests.tiny import glm, qwen_27b, random_ids, read_rows, saved, tiny_config, tiny_model, write_rows


def plan(capsys, config, *flags):
    config.save_pretrained("config-only")
    assert main(["plan", "--model_name", "config-only", "--json", *flags]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("config", "ranks", "figures"),
    [(qwen_27b, 8, (65_536, 128 * GIB, 16 * GIB)), (glm, 32, (95_232, 186 * GIB, 5.8125 * GIB))],
)
def test_the_papers_figures(capsys, config, ranks, figures):
    found = plan(capsys, config(), "--device=H20", f"--num_gpus={ranks}", "--max_context_length=2097152")
    assert (found["state_bytes_per_token"], found["state_bytes"], found["state_bytes_per_rank"]) == figures
    assert found["peak_device_bytes"] == sum(found["parts"].values()) < found["ordinary_bytes"]


def test_a_layout_that_fits_is_proposed_and_its_traffic_is_counted(capsys):
    flags = ("--device=H20", "--num_gpus=32", "--max_context_length=2097152")
    whole, divided = (plan(capsys, glm(), *flags, f"--expert_parallel={divides}") for divides in (False, True))
    assert not whole["fits"] and whole["proposal"]["fits"] and whole["proposal"]["layout"] == divided["layout"]
    assert divided["phases"]["read"]["traffic_bytes"] > whole["phases"]["read"]["traffic_bytes"] > 0


@pytest.mark.parametrize(("length", "phases"), [(512, ["batch", "update"]), (2**20, ["read", "sweep", "update"])])
def test_given_rows_go_in_batches_or_are_swept(capsys, length, phases):
    found = plan(capsys, qwen_27b(), "--device=H200", "--objective=sft", f"--max_context_length={length}")
    assert found["fits"] and found["prompt_tokens"] == length and list(found["phases"]) == phases


def test_a_model_too_large_does_not_fit_and_is_no_error(capsys):
    found = plan(capsys, qwen_27b(), "--device=p4")
    assert (found["fits"], found["dtype"], found["longest_prompt"]) == (False, "float32", 0)
    assert found["excess_bytes"] == found["peak_device_bytes"] - found["available_bytes"] > 90 * GIB


def test_the_text_has_every_part(capsys):
    tiny_config().save_pretrained("model")
    assert main(["plan", "--model_name=model", "--max_completion_length=8", "--gradient=detached", "--beta=0.1"]) == 0
    text = capsys.readouterr().out
    for word in ("Weights", "Optimizer", "Activations", "Logits", "Ordinary", "Excess", "Disk", "Reference", "It fits"):
        assert word in text
    assert "Sweep" not in text


def test_a_run_takes_the_sizes_and_the_tiers_that_were_planned(train, tmp_path):
    settings = {
        "model_name": saved(tiny_model("qwen3_5_text")),
        "chunk_size": 16,
        "capsule_ratio": 0.5,
        "device": "cpu",
    }
    settings |= {"dtype": "float32", "num_generations": 4, "max_completion_length": 8}
    found = longstraw.plan_run(**settings)
    _, result = train(train_data=write_rows(tmp_path / "long.jsonl", [{"prompt": "a" * 503}]), **settings)
    step = read_rows(result.output_dir / "metrics.jsonl")[-1]
    assert {name: step[name] for name in found.sizes} == found.sizes
    assert step["memory/predicted_peak_bytes"] == pytest.approx(found.peak_device_bytes, rel=0.1)
    on_disk = sum(tiers["disk"] for tiers in found.tiers.values())
    assert step["memory/tier/disk_bytes"] == pytest.approx(on_disk, rel=0.1)
    assert step["memory/moved_bytes"] == pytest.approx(sum(p.moved_bytes for p in found.phases.values()), rel=0.1)


def test_the_flops_of_the_matrices_are_those_that_torch_counts():
    model = tiny_model(hidden_size=256, intermediate_size=1024, num_hidden_layers=8)
    found = longstraw.plan_run(
        model_name=saved(model), lora_rank=0, device="A100", max_context_length=17, max_completion_length=8
    )
    longstraw.read(model, [2])  # the first read runs one more token
    with FlopCounterMode(display=False) as counter, longstraw.read(model, random_ids(9)):
        pass
    assert found.phases["read"].flops == pytest.approx(counter.get_total_flops(), rel=0.06)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["plan"], "model_name is not set"),
        (["plan", "--device", "H300"], "device cannot be 'H300'"),
        (["plan", "--max_context_length", "16777217"], "less than or equal to 16777216"),
        (["train", "--train_data", "x", "--device", "H100"], "H100 is for `longstraw plan`"),
        (["train", "--train_data", "x", "--num_gpus", "200"], "num_gpus is 200, but this machine has"),
    ],
)
def test_mistakes(capsys, flags, message):
    assert main(flags) == 2
    assert message in capsys.readouterr().err


def test_ranks_share_the_disk_and_a_file_is_no_disk(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: psutil.disk_usage(".")._replace(free=10 * GIB))
    flags = ["--device=H20", "--num_gpus=8", "--max_context_length=4194304", "--cpu_offload=false"]
    found = plan(capsys, qwen_27b(), *flags, "--offload_dir=.")
    assert found["disk_excess_bytes"] == 8 * sum(tiers["disk"] for tiers in found["tiers"].values()) - 10 * GIB > 0
    found = plan(capsys, qwen_27b(), *flags, "--offload_dir=config-only/config.json")
    assert not found["fits"] and "cannot take the state" in found["notes"][0]
