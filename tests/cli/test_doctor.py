import json
import re
from importlib import import_module
from pathlib import Path

import pytest
import torch

import longstraw
from longstraw.attention.dense import select
from longstraw.attention.dense.cpu import CpuFlash
from longstraw.cli.main import main
from longstraw.doctor import kernels
from longstraw.kernels.registry import Case, FastPath
from longstraw.plan.saved_rates import rates_file, save_rates
from tests.tiny import saved, tiny_model

ON_THE_CPU = ["doctor", "--device", "cpu", "--dtype", "float32"]


def test_every_check_passes_and_the_plan_uses_the_rates(capsys):
    assert main([*ON_THE_CPU, "--num_gpus", "2", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    statuses = {check["name"]: check["status"] for check in report["checks"]}
    assert {name for name, status in statuses.items() if status != "ok"} == {"host tier", "CUDA graphs"}
    assert {
        "disk tier",
        "collectives: latency",
        "attention (float32, width 128, group 4): CPU flash",
    } <= statuses.keys()
    assert all(check["rate"] > 0 for check in report["checks"] if check["status"] == "ok")

    job = {"model_name": saved(tiny_model()), "device": "cpu", "dtype": "float32", "num_gpus": 2}
    phase = longstraw.plan_run(**job, max_completion_length=8).as_dict()["phases"]["update"]
    assert phase["traffic_seconds"] == pytest.approx(phase["traffic_bytes"] / report["rates"]["near_bytes"])


def test_the_doctor_has_a_case_for_every_fast_path():
    declared = set()
    for path in Path(longstraw.__file__).parent.rglob("*.py"):
        if re.search(r"FastPath|chunk_path", path.read_text()):
            name = ".".join(path.relative_to(Path(longstraw.__file__).parents[1]).with_suffix("").parts)
            declared |= {value for value in vars(import_module(name)).values() if isinstance(value, FastPath)}
    assert {path for path, _ in kernels.cases(torch.device("cpu"), torch.float32)} == declared


def test_a_wrong_kernel_and_an_unusable_folder_fail(capsys, monkeypatch):
    class Halved(CpuFlash):
        def backward(self, *arguments):
            return tuple(gradient / 2 for gradient in super().backward(*arguments))

    monkeypatch.setattr(select, "CpuFlash", Halved)
    monkeypatch.setattr(kernels, "cases", lambda *given: [(select.ATTENTION, Case(*given, 16, 16))])
    Path("file").touch()
    assert main([*ON_THE_CPU, "--offload_dir", "file"]) == 1
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "failed attention (float32, width 16): CPU flash its result is wrong" in lines
    assert any("tiled products" in line and line.endswith("FLOP/s, used") for line in lines)
    assert any(line.startswith("failed disk tier") and "not a folder" in line for line in lines)


@pytest.mark.parametrize("flag", [["--dtype", "int3"], ["--device", "H100"], ["--num_gpus", "0"], ["--nope"]], ids=str)
def test_a_mistake_exits_with_2(flag):
    assert main(["doctor", *flag]) == 2


def test_a_named_gpus_plan_takes_the_rates_that_were_measured_on_one():
    job = {"model_name": saved(tiny_model()), "device": "H100", "max_completion_length": 8}
    assumed = longstraw.plan_run(**job)
    save_rates("H100", "bfloat16", {"matmul_flops": 1e6})
    measured = longstraw.plan_run(**job)
    assert measured.step_seconds > 100 * assumed.step_seconds and "h100-bfloat16.json" in str(measured)
    assert longstraw.plan_run(**job, gpu_figures={"memory_gib": 79.6}).step_seconds == assumed.step_seconds


@pytest.mark.parametrize(
    "text",
    ["", "[]", '{"format_version": 2, "rates": {}}', '{"format_version": 1, "rates": {"syncs": 0}}', '{"rates": 1}'],
)
def test_a_damaged_file_of_rates_is_named(text):
    save_rates("H100", "bfloat16", {})
    rates_file("H100", "bfloat16").write_text(text)
    with pytest.raises(longstraw.UserError, match=r"h100-bfloat16\.json does not hold"):
        longstraw.plan_run(model_name=saved(tiny_model()), device="H100", max_completion_length=8)
