"""State on disk and in host memory, against state on the device."""

import errno
import gc
import os
import resource
import shutil
import signal
import threading
from functools import cache

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import longstraw
from longstraw.specs.placement import StateShape, TierBudget, tier_bytes
from longstraw.state.tiers.disk import DiskTier
from tests.tiny import engine_gradient, random_ids, read_rows, relative_error, saved, tiny_model

FAMILIES = ["llama", "qwen3_5_text", "glm_moe_dsa", "deepseek_v3", "gpt_oss"]
PROMPT, RESPONSES = random_ids(70), [random_ids(5, seed=1), random_ids(2, seed=2)]
SIZES = {"chunk_size": 8, "page_size": 16}
shared_model = cache(tiny_model)


def open_files(folder):
    descriptors = range(max(256, psutil.Process().num_fds() * 2))
    links = (os.path.realpath(f"/proc/self/fd/{descriptor}") for descriptor in descriptors)
    return [link for link in links if link.startswith(f"{folder}/")]


@pytest.mark.default_cases("llama", "gpt_oss")
@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=8)
@given(
    length=st.integers(1, 70),
    chunk_size=st.integers(3, 20),
    page_size=st.integers(1, 40),
    ratio=st.sampled_from([0, 0.003, 0.5]),
)
def test_the_gradient_is_the_same_with_state_on_disk(family, length, chunk_size, page_size, ratio):
    model, prompt, sizes = shared_model(family), random_ids(length), {"chunk_size": chunk_size, "page_size": page_size}
    found = engine_gradient(model, prompt, RESPONSES, capsule_ratio=ratio, **sizes)
    assert relative_error(found, engine_gradient(model, prompt, RESPONSES, **sizes)) < 1e-6


@pytest.mark.default_cases("llama-exact", "gpt_oss-detached")
@pytest.mark.parametrize("gradient", ["exact", "detached"])
@pytest.mark.parametrize("family", FAMILIES)
def test_samples_and_repeated_sweeps_are_the_same_in_16_bits(family, gradient):
    model = tiny_model(family, lora=True).bfloat16()

    def run(**options):
        with longstraw.read(model, PROMPT, gradient=gradient, **SIZES, **options) as prompt:
            responses = prompt.sample(2, 4, seed=0)
            for response in responses:
                prompt.logprobs(response).sum().backward()
                prompt.backward()
        gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
        model.zero_grad()
        return responses, gradients, prompt.usage.peak_bytes["disk"]

    (*found, on_disk), (*wanted, none) = run(capsule_ratio=0), run()
    assert on_disk > none == 0
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.mark.cuda
@pytest.mark.parametrize("cpu_offload", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_gradient_is_the_same_with_state_off_the_gpu(family, cpu_offload):
    model = tiny_model(family).cuda()
    with longstraw.read(model, PROMPT, capsule_ratio=0.3, cpu_offload=cpu_offload, **SIZES) as prompt:
        assert set(+prompt.usage.peak_bytes) == {"device", "host" if cpu_offload else "disk"}
    found = engine_gradient(model, PROMPT, RESPONSES, capsule_ratio=0.3, cpu_offload=cpu_offload, **SIZES)
    assert relative_error(found, engine_gradient(model, PROMPT, RESPONSES, **SIZES)) < 1e-5


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "glm_moe_dsa"])
@pytest.mark.parametrize("ratio", [0.25, 0.6, 1])
def test_the_capsule_is_the_most_whole_pages_within_its_share(family, ratio):
    with longstraw.read(shared_model(family), random_ids(161), capsule_ratio=ratio, **SIZES) as prompt:
        held = prompt.usage.peak_bytes
        assert held["device"] + held["disk"] == prompt.state_bytes
        assert ratio - 0.1 < held["device"] / prompt.state_bytes <= ratio


def test_capsule_bytes_counts_the_gradient_too():
    with longstraw.read(tiny_model(), random_ids(161), capsule_bytes=50_000, **SIZES) as prompt:
        prompt.logprobs(RESPONSES[0]).sum().backward()
        prompt.backward()
    assert prompt.usage.peak_bytes["device"] == 8 * 16 * 384  # eight pages at 384 bytes a token, and no gradient
    with longstraw.read(tiny_model(), random_ids(161), capsule_bytes=75_000, **SIZES) as prompt:
        prompt.logprobs(RESPONSES[0]).sum().backward()
        prompt.backward()
    assert prompt.usage.peak_bytes["device"] == (10 + 2) * 16 * 384  # all pages, and the gradient of two


@pytest.mark.default_cases("llama")
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "glm_moe_dsa"])
def test_memory_holds_no_more_for_a_longer_prompt(family):
    def most_held(length):
        held = []

        def count(*_):
            storages = {
                t.untyped_storage().data_ptr(): t.untyped_storage().nbytes()
                for t in gc.get_objects()
                if type(t) is torch.Tensor
            }
            held.append(sum(storages.values()))

        model = shared_model(family)
        with longstraw.read(model, random_ids(length), capsule_ratio=0, **SIZES) as prompt:
            logprobs = prompt.logprobs(RESPONSES[0])
            logprobs.sum().backward()
            count()
            prompt.backward()
        model.zero_grad()
        return held[0], prompt.usage.peak_bytes["disk"]

    gc.collect()
    (short, short_disk), (long, long_disk) = most_held(65), most_held(321)
    assert long - short < 0.1 * (long_disk - short_disk)


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="looks at open files through /proc")  # noqa: PTH112
def test_the_scratch_file_has_no_name_and_ends_with_the_prompt(tmp_path):
    folder, threads = tmp_path / "new/scratch", threading.active_count()
    with longstraw.read(tiny_model(), PROMPT, capsule_ratio=0, offload_dir=folder, **SIZES):
        assert len(open_files(folder)) == 1 and not list(folder.iterdir())
    assert not open_files(folder) and threading.active_count() <= threads


def test_room_on_disk_is_checked_before_the_read(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: psutil.disk_usage(".")._replace(free=1000))
    with pytest.raises(longstraw.UserError, match=f"{tmp_path}, which needs 52,992 bytes: only 1,000 are free"):
        longstraw.read(tiny_model(), PROMPT, capsule_ratio=0, offload_dir=tmp_path, progress=pytest.fail)


def test_a_disk_that_fills_up_stops_the_read(tmp_path):
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(longstraw.UserError, match=f"{tmp_path}, which needs 52,992 bytes: File too large"):
            longstraw.read(tiny_model(), PROMPT, capsule_ratio=0, offload_dir=tmp_path, **SIZES)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_short_read_is_an_error(monkeypatch):
    with longstraw.read(tiny_model(), PROMPT, capsule_ratio=0, **SIZES) as prompt:
        read_bytes = DiskTier.read_bytes
        monkeypatch.setattr(
            DiskTier, "read_bytes", lambda tier, *rest: (tier.file.truncate(9), read_bytes(tier, *rest))
        )
        with pytest.raises(longstraw.UserError, match=r"a read gave \d+ of"):
            prompt.logprobs(RESPONSES[0])


def test_one_lost_write_of_gradient_stops_the_run_with_the_weights_unchanged(train, monkeypatch):
    write_bytes, lost = DiskTier.write_bytes, []

    def failing_once(tier, offset, array):
        if array.dtype == "float32" and not lost:
            lost.append(offset)
            raise OSError(errno.ENOSPC, "No space left on device")
        write_bytes(tier, offset, array)

    monkeypatch.setattr(DiskTier, "write_bytes", failing_once)
    model = tiny_model()
    with pytest.raises(longstraw.UserError, match="No space left"):
        train(model=model, lora_rank=0, capsule_ratio=0)
    torch.testing.assert_close(model.state_dict(), tiny_model().state_dict(), rtol=0, atol=0)


def test_a_folder_that_cannot_be_written_is_reported_before_there_is_a_run(train, tmp_path):
    with pytest.raises(longstraw.UserError, match=r"rows.jsonl/scratch, which needs [\d,]+ bytes"):
        train(capsule_ratio=0, offload_dir=tmp_path / "rows.jsonl/scratch")
    assert not (tmp_path / "runs").exists()


def test_a_run_on_disk_equals_one_in_memory_and_says_where_its_state_lay(train, capsys):
    settings = {"model_name": saved(tiny_model("qwen3_5_text")), "beta": 0.1}
    in_memory, on_disk = train(**settings)[1], train(capsule_ratio=0.003, **settings)[1]
    assert "is the least that works" in capsys.readouterr().err
    wanted, found = (read_rows(result.output_dir / "metrics.jsonl")[-1] for result in (in_memory, on_disk))
    assert (found["grad_norm"], found["kl"]) == pytest.approx((wanted["grad_norm"], wanted["kl"]), rel=1e-5)
    assert wanted["memory/tier/disk_bytes"] == wanted["memory/moved_bytes"] == 0
    assert 0 < found["memory/tier/disk_bytes"] < found["memory/moved_bytes"]
    assert 0 < found["memory/tier/device_bytes"] < wanted["memory/tier/device_bytes"]


@pytest.mark.default_cases("llama-None", "glm_moe_dsa-0")
@pytest.mark.parametrize("capsule_ratio", [None, 0.3, 0])
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3_5_text", "glm_moe_dsa"])
def test_each_tier_holds_what_was_planned(family, capsule_ratio):
    model, ids = shared_model(family), random_ids(200)
    with longstraw.read(model, ids, capsule_ratio=capsule_ratio, **SIZES) as prompt:
        prompt.logprobs(RESPONSES[0][:3]).sum().backward()
        prompt.backward()
    model.zero_grad()
    shape = StateShape(longstraw.layer_plan(model), 4, len(ids) - 1, *SIZES.values(), keeps_gradient=True)
    passing = 2 * shape.plan.boundary_bytes(4)  # the gradients of a chunk's two boundaries
    state = TierBudget(capsule_ratio).place_state(shape)
    for tier, planned in tier_bytes(state, TierBudget(capsule_ratio).place_gradient(state)).items():
        assert 0.7 * planned <= prompt.usage.peak_bytes[tier] <= planned + passing
