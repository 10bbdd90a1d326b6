"""The code for a GPU, on the stand-in. Triton's interpreter multiplies wrongly in bfloat16, so it uses float16."""

import copy
import json
from pathlib import Path

import pytest
import torch

import longstraw
from longstraw.attention.dense import cuda
from longstraw.cli.main import main
from longstraw.engine.decode.responses import Start
from longstraw.engine.decode.sample import sample
from longstraw.engine.decode.sampling import Sampling
from longstraw.engine.span import Span
from longstraw.engine.verify.admission import attach
from longstraw.kernels.registry import REGISTRY
from longstraw.state.pool import BlockPool
from tests.episodes import Run, add, save_calling_model
from tests.interrupting import Killed, at_rests, kill_after, restored_tokens, trainer_of
from tests.runs import outcome
from tests.tiny import (
    engine_gradient,
    random_ids,
    read_rows,
    relative_error,
    saved,
    stock_gradient,
    tiny_model,
    write_rows,
)

pytestmark = pytest.mark.filterwarnings("ignore:(flash-linear-attention|mamba-ssm) is skipped")

# Few layers and heads, since the interpreter is slow. Every expert is chosen, so that rounding tips no choice.
_ALTERNATING = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
KINDS = {
    "qwen3": {"num_hidden_layers": 2},
    "qwen3_5_text": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    "glm_moe_dsa": {
        "num_hidden_layers": 2,
        "indexer_types": ["full", "shared"],
        "index_n_heads": 8,
        "num_experts_per_tok": 4,
    },
    "deepseek_v3": {"num_hidden_layers": 2, "qk_nope_head_dim": 8, "num_experts_per_tok": 4},
    "gemma2": _ALTERNATING,
    "nemotron_h": {"num_hidden_layers": 2, "layers_block_type": ["linear_attention", "full_attention"]},
    "qwen4_text": {
        "num_hidden_layers": 1,
        "layer_types": ["indexed_attention"],
        "indexer_n_heads": 8,
        "indexer_budget": 30,
    },
    "deepseek_v4": {"num_experts_per_tok": 4, "index_n_heads": 8, "index_topk": 10},
    "llama4_text": {"num_hidden_layers": 2, "num_experts_per_tok": 4},
    "gpt_oss": {**_ALTERNATING, "num_experts_per_tok": 4},
}
ON_THE_GPU = {"peak_tflops": 1, "device": "cuda", "dtype": "float16", "num_generations": 2, "max_completion_length": 3}


@pytest.fixture(autouse=True)
def _with_cudnn_for_short_chunks(monkeypatch):
    monkeypatch.setattr(cuda, "CUDNN_UNIT", 8)


def on_the_gpu(family):
    return tiny_model(family, lora=True, **KINDS[family]).to("cuda", torch.float16)


@pytest.mark.default_cases("qwen3_5_text", "glm_moe_dsa", "deepseek_v3", "gpt_oss", "qwen4_text")
@pytest.mark.parametrize("family", KINDS)
def test_each_layer_kind_has_the_stock_gradient_with_some_pages_on_the_host(family, stand_in):
    model, prompt, responses = on_the_gpu(family), random_ids(20), [random_ids(5, seed=1)]
    wanted = stock_gradient(copy.deepcopy(model).to("cpu", torch.float32), prompt, responses)
    found = engine_gradient(model, prompt, responses, chunk_size=8, page_size=8, capsule_ratio=0.5)
    assert relative_error(found, wanted) < 0.02


@pytest.mark.default_cases("qwen3_5_text", "glm_moe_dsa")
@pytest.mark.parametrize("family", [each for each in KINDS if each != "deepseek_v4"])  # which cannot load in float16
def test_each_layer_kind_trains_a_step_and_samples_from_the_policy(family, stand_in, train):
    folder = saved(tiny_model(family, **KINDS[family]))
    _, result = train(lambda completions, **_: [0.0, 1.0], model_name=folder, num_steps=1, **ON_THE_GPU)
    (step,) = read_rows(result.output_dir / "metrics.jsonl")
    assert step["grad_norm"] > 0 and step["sampling/sampling_logp_difference/max"] < 0.05
    kernels = json.loads((result.output_dir / "run.json").read_text())["kernels"]
    in_triton = {label.split(" (")[0] for label, name in kernels.items() if name == "Triton"}
    is_sparse = family in ("glm_moe_dsa", "qwen4_text")
    assert in_triton >= ({"sparse attention", "indexer's scores"} if is_sparse else {"decoding"})


@pytest.mark.default_cases("qwen3", "glm_moe_dsa")
@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text", "glm_moe_dsa"])
def test_a_chunk_of_the_read_and_a_decoded_token_hardly_wait(family, stand_in):
    model, counts = attach(on_the_gpu(family)), []

    def count(_tokens):
        counts.append((stand_in.launches, len(stand_in.syncs)))

    def most_between_calls(skipped):
        steps = torch.tensor(counts[skipped:]).diff(dim=0)
        counts.clear()
        return steps.amax(0).tolist()

    span = Span(model, random_ids(40).cuda(), 8, 16, False)
    span.read(count)
    launches, syncs = most_between_calls(skipped=1)  # the first two chunks choose their kernels
    assert launches > 20 and syncs <= 1  # a run's progress bar adds one
    starts = [Start(span, 50, key) for key in range(2)]
    sample(starts, Sampling(3), 2, count)
    launches, syncs = most_between_calls(skipped=0)
    assert launches > 20 and syncs == 1
    sample(starts, Sampling(3), 2, count, captures=True)
    assert most_between_calls(skipped=0) == [1 + len(starts), 1]  # the graph, and each row's noise


def test_a_run_with_the_host_tier_resumes_evaluates_and_exports(stand_in, train, step_gradients, settings_for_tiny):
    folder = saved(tiny_model("qwen3", **KINDS["qwen3"]))
    settings = {**ON_THE_GPU, "model_name": folder, "capsule_ratio": 0, "save_steps": 1}
    train(**settings)
    for steps in (1, 2):
        _, result = train(**settings, num_steps=steps, output_dir="cut", resume=True)
    assert read_rows(result.output_dir / "metrics.jsonl")[-1]["memory/tier/host_bytes"] > 0
    assert torch.equal(step_gradients[3], step_gradients[1])

    scoring = ["--eval_data", settings_for_tiny["train_data"], "--reward", "tests.tiny:varied", "--device", "cuda"]
    launches = stand_in.launches
    assert main(["eval", "cut", *scoring, "--max_eval_samples", "1"]) == 0 and stand_in.launches > launches
    assert main(["export", "cut", "--to", "merged", "--merge"]) == 0


def test_a_step_with_the_host_tier_goes_on_from_its_snapshots(stand_in):
    folder = saved(tiny_model("qwen3_5_text", **KINDS["qwen3_5_text"]))
    write_rows(Path("rows.jsonl"), [{"prompt": "A prompt of four chunks, or so."}])
    settings = {**ON_THE_GPU, "model_name": folder, "train_data": "rows.jsonl", "num_steps": 1, "chunk_size": 8}
    settings |= {"capsule_ratio": 0.5, "kept_tokens": 0, "min_completion_length": 5, "max_completion_length": 5}
    settings |= {"check_reward": False}
    train = trainer_of(settings, lambda completions, **_: [0.0, 1.0])
    train("whole")
    for phase in ("sample", "sweep"):
        with pytest.raises(Killed), at_rests(lambda _: True, kill_after(phase)):
            train("cut")
    train("cut")
    assert outcome("cut") == outcome("whole") and restored_tokens("cut")[0] > 0


def test_a_resumed_run_takes_the_recorded_kernel(stand_in, train, capsys):
    settings = {**ON_THE_GPU, "model_name": saved(tiny_model("qwen3", **KINDS["qwen3"])), "resume": True}
    _, result = train(**settings, num_steps=1, output_dir="run")
    label, path = "attention (float16, width 16, group 2)", result.output_dir / "run.json"
    assert f"{label}: cuDNN" in capsys.readouterr().err
    path.write_text(path.read_text().replace('"cuDNN"', '"memory-efficient"'))
    train(**settings, num_steps=2, output_dir="run")
    assert REGISTRY.used()[label] == json.loads(path.read_text())["kernels"][label] == "memory-efficient"


def test_a_planted_mix_of_devices_fails(stand_in, monkeypatch):
    monkeypatch.setattr(BlockPool, "_allocate", lambda pool, like: torch.zeros(9, 2, pool.block_tokens, 16).half())
    with longstraw.read(on_the_gpu("qwen3"), random_ids(5)) as prompt, pytest.raises(RuntimeError, match="same device"):
        prompt.sample(1, 2)


def test_the_stand_in_refuses_and_counts_what_cuda_does(stand_in):
    x = torch.ones(3, device="cuda", requires_grad=True)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    x.register_hook(lambda gradient: gradient * torch.ones(3))
    with pytest.raises(RuntimeError, match="same device"):
        (x * torch.tensor(2.0)).sum().backward()
    assert not stand_in.syncs and x.device.type == "cuda" and x.cpu().is_cpu
    x.tolist(), bool(x[0]), x[x > 0], x[[0, 1]], x.new_tensor([1.0])
    assert len(stand_in.syncs) == 6


def test_a_step_of_episodes_with_a_kl_term(stand_in, tmp_path):
    settings = {"peak_tflops": 1, "device": "cuda", "beta": 0.1, "num_iterations": 2, "num_steps": 2}
    first, second = Run(save_calling_model(tmp_path / "calling"), tools=[add], **settings).metrics
    assert first["episodes/turns"] > 1 and first["sampling/sampling_logp_difference/max"] < 1e-4 < second["kl"]
