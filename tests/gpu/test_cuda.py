"""The engine on a GPU. `make test-gpu` runs these, and the training tests that are marked `cuda`."""

import copy
import warnings

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5

import longstraw
from longstraw.cli.main import main
from longstraw.engine.decode.capture import count_waits
from longstraw.engine.decode.responses import Start
from longstraw.engine.decode.sample import sample
from longstraw.engine.decode.sampling import Sampling
from longstraw.engine.span import Span, no_progress
from longstraw.engine.verify.admission import attach
from longstraw.models.stock import _without_kernel
from tests import layouts, supervised
from tests.interrupting import count_rests, restored_tokens, run_with_kills, trainer_of
from tests.tiny import (
    NEWEST_KINDS,
    engine_gradient,
    random_ids,
    read_rows,
    relative_error,
    saved,
    stock_gradient,
    stock_logprobs,
    tiny_model,
)

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def _with_a_stock_model_in_full_float32(monkeypatch):
    for name in ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"):  # or it would call a library's
        monkeypatch.setattr(modeling_qwen3_5, name, _without_kernel(getattr(modeling_qwen3_5, name)))
    monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee")


LAYER_KINDS = ["qwen3_5_text", "glm_moe_dsa", "deepseek_v3", "gemma2", "gpt_oss"]
_ALL_EXPERTS = {"num_experts_per_tok": 4}
_LATENT = {**_ALL_EXPERTS, "qk_nope_head_dim": 8}  # a width that flash attention takes
# The heads that the doctor tries, for which flash-linear-attention has then tuned its kernels.
_RECURRENT = {
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
IN_16_BITS = {"qwen3_5_text": _RECURRENT, "glm_moe_dsa": _LATENT, "deepseek_v3": _LATENT, "gpt_oss": _ALL_EXPERTS}
RESPONSES = [random_ids(33, seed=1), random_ids(1, seed=2)]


@pytest.mark.parametrize(("length", "chunk_size"), [(2, 1), (300, 37)])
@pytest.mark.parametrize("lora", [True, False], ids=["lora", "all weights"])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2", *LAYER_KINDS, *NEWEST_KINDS])
def test_exact_in_fp32(family, lora, length, chunk_size):
    model, prompt = tiny_model(family, lora).cuda(), random_ids(length)
    found = engine_gradient(model, prompt, RESPONSES, chunk_size=chunk_size, page_size=128)
    assert relative_error(found, stock_gradient(model, prompt, RESPONSES)) < 1e-4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", ["qwen3", *LAYER_KINDS])
def test_in_16_bits_the_gradient_errs_as_the_stock_one_does_and_sampling_is_on_policy(family, dtype):
    """Half of the state is in the host tier. Every expert is chosen, so that rounding tips no choice."""
    narrow, prompt = tiny_model(family, lora=True, **IN_16_BITS.get(family, {})).to("cuda", dtype), random_ids(300)
    wide = copy.deepcopy(narrow).float()
    wanted = stock_gradient(wide, prompt, RESPONSES)
    own_error = relative_error(stock_gradient(narrow, prompt, RESPONSES), wanted)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "(Triton|cuDNN|FlashAttention 2|varlen flash) is skipped")
        found = engine_gradient(narrow, prompt, RESPONSES, chunk_size=37, page_size=128, capsule_ratio=0.5)
        span = Span(attach(narrow), prompt[:-1].cuda(), 37, 148, False)
        span.read(no_progress)
        starts = [Start(span, int(prompt[-1]), key) for key in range(5)]
        responses = sample(starts, Sampling(40, end_tokens=(2, 3, 4, 5)), 3, no_progress, captures=True)
    assert relative_error(found, wanted) < 2 * own_error

    with torch.no_grad():
        right, stock = (
            torch.cat([stock_logprobs(model, prompt, torch.tensor(each.ids)) for each in responses]).cpu()
            for model in (wide, narrow)
        )
    drawn = torch.tensor([logprob for response in responses for logprob in response.logprobs])
    assert relative_error(drawn, right) < 2 * relative_error(stock, right)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text", "glm_moe_dsa"])
def test_a_chunk_of_the_read_waits_at_most_once(family):
    if family == "glm_moe_dsa" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("routed experts wait on this GPU")
    model = attach(tiny_model(family, lora=True, **IN_16_BITS.get(family, {})).to("cuda", torch.bfloat16))
    ids = random_ids(100).cuda()
    Span(model, ids, 37, 148, False).read(no_progress)  # which chooses the kernels
    span = Span(model, ids, 37, 148, False)
    assert count_waits(lambda: span.read(no_progress)) <= 3 == count_waits(lambda: [int(each) for each in ids[:3]])


def test_a_long_prompt_in_round_chunks_errs_as_the_stock_model_does():
    """These are the lengths that cuDNN takes, where it is the fastest."""
    narrow = tiny_model("qwen3", lora=True, head_dim=128, max_position_embeddings=2**14).to("cuda", torch.bfloat16)
    prompt, responses = random_ids(13_000), [random_ids(2100, seed=1)]
    wanted = stock_gradient(copy.deepcopy(narrow).float(), prompt, responses)
    found = engine_gradient(narrow, prompt, responses, chunk_size=4096, page_size=8192)
    assert relative_error(found, wanted) < 2 * relative_error(stock_gradient(narrow, prompt, responses), wanted)


@pytest.mark.parametrize("flags", [[], ["--quantization", "nf4"]], ids=["16 bits", "nf4"])
@pytest.mark.parametrize("family", LAYER_KINDS)
def test_verify_passes(family, flags):
    if flags:
        pytest.importorskip("bitsandbytes")
    model = tiny_model(family, hidden_size=64, **IN_16_BITS.get(family, {}))
    assert main(["verify", "--model_name", saved(model), "--device", "cuda", *flags]) == 0


@pytest.mark.parametrize("family", ["llama", *LAYER_KINDS])
def test_greedy_equals_stock_generate(family):
    model, ids = tiny_model(family, lora=True).cuda(), random_ids(100).cuda()
    wanted = model.generate(input_ids=ids[None], max_new_tokens=20, do_sample=False)[0, 100:]
    with longstraw.read(model, ids, 32, page_size=32) as prompt:
        assert [response.tolist() for response in prompt.sample(3, 20, temperature=0)] == [wanted.tolist()] * 3


def test_a_run_on_the_gpu_stays_inside_its_budget(train):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.get_per_process_memory_fraction()
    _, result = train(device="cuda", memory_budget="512MiB", capsule_ratio=0)
    step = read_rows(result.output_dir / "metrics.jsonl")[-1]
    assert step["memory/peak_bytes"] < 2**29 and step["memory/tier/host_bytes"] > 0 == step["memory/redone"]
    assert torch.cuda.get_per_process_memory_fraction() == before


def test_the_gpus_allocator_enforces_the_budget_and_the_step_is_redone(train):
    model = tiny_model().cuda()
    model.model.embed_tokens.register_forward_hook(
        lambda _, ids, out: out + torch.zeros(2**30 * (ids[0].size(1) > 8) + 1, dtype=torch.uint8, device="cuda")[0]
    )
    _, result = train(model=model, device="cuda", memory_budget="512MiB")
    assert read_rows(result.output_dir / "metrics.jsonl")[-1]["chunk_size"] == 8


def test_plan_measures_the_gpu():
    found = longstraw.plan_run(model_name=saved(tiny_model()), device="cuda", max_completion_length=8)
    assert found.fits and 0 < found.step_seconds < 60


@pytest.mark.parametrize("lora_rank", [0, 8])
def test_a_resumed_run_equals_a_whole_one_to_rounding(train, step_gradients, lora_rank):
    settings = {"device": "cuda", "lora_rank": lora_rank, "save_steps": 1, "learning_rate": 1e-3}
    train(num_steps=3, **settings)
    for steps in (1, 3):
        train(num_steps=steps, output_dir="cut", resume=True, **settings)
    assert relative_error(step_gradients[5], step_gradients[2]) < 1e-2


@pytest.mark.parametrize("model", ["llama", "qwen"])
def test_a_step_goes_on_from_its_snapshots_to_rounding(model):
    train = trainer_of(layouts.job(model, device="cuda", num_steps=1, capsule_ratio=0.5, kept_tokens=0))
    rests = count_rests(lambda: train("whole"))
    run_with_kills(lambda: train("cut"), stride=rests // 8)
    assert restored_tokens("cut")[0] > 0
    assert relative_error(layouts.gradient("cut"), layouts.gradient("whole")) < 1e-3


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("objective", ["sft", "pretrain", "mlm", "diffusion"])
def test_each_objective_has_the_gradient_that_it_has_on_the_cpu(objective, dtype, step_gradients):
    changes = {
        "mlm": {"config_overrides": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}},
        "diffusion": {"config_overrides": {"dropout": 0.0}},
    }.get(objective, {"chunk_size": 32, "lora_rank": 0, "max_completion_length": 3})
    settings = supervised.job(objective, **changes, sample_steps=1, eval_fraction=0.1)
    supervised.train(settings)
    supervised.train(settings, device="cuda", dtype=dtype)
    assert relative_error(*reversed(step_gradients)) < (1e-3 if dtype == "float32" else 0.1)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="one GPU")
@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("dp_size", [1, 2])
@pytest.mark.parametrize("model", ["qwen-moe", "glm"])
def test_two_gpus_give_the_run_of_one(model, dp_size, sharded):
    settings = layouts.job(model, device="cuda", lora_rank=0)
    layout = {"num_gpus": 2, "data_parallel_size": dp_size, "shard_weights": sharded, "expert_parallel": sharded}
    layouts.require_same_run(layouts.train(settings | layout), layouts.train(settings), 1e-3)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="one GPU")
def test_a_model_need_not_be_on_the_current_gpu():
    model, prompt = tiny_model("gemma2", lora=True).bfloat16(), random_ids(100)
    wanted, found = (engine_gradient(model.to(gpu), prompt, RESPONSES, chunk_size=37) for gpu in ("cuda:0", "cuda:1"))
    assert relative_error(found, wanted) < 0.02
