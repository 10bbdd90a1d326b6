import time
import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from longstraw.kernels import probing
from longstraw.kernels.registry import Candidate, Case, FastPath, Package, Registry, Trial

ON_GPU, ON_CPU = Case(torch.device("cuda"), torch.bfloat16, 64), Case(torch.device("cpu"), torch.bfloat16, 64)
LABEL = "doubling (bfloat16, width 64)"


@pytest.fixture(autouse=True)
def _with_no_gpu_to_wait_for(monkeypatch):
    monkeypatch.setattr(probing, "synchronize", lambda _: None)


def taking(name, seconds=0.0, factor=2, **options):
    def kernel(x):
        time.sleep(seconds)
        return factor * x

    kernel.name = name
    return Candidate(name, lambda _: kernel, **options)


def path_of(*candidates, agrees=lambda kernel, _: kernel(3) == 6):
    return FastPath(
        "doubling", candidates, taking("plain"), agrees, lambda kernel, _: Trial(1, "B", lambda: kernel(99))
    )


def test_a_gpu_takes_the_fastest_right_kernel_and_a_cpu_the_first():
    path = path_of(
        taking("slow", 0.02), taking("wrong", factor=3), taking("fast"), taking("unsuited", suits=lambda _: 0)
    )
    for case, wanted in ((ON_GPU, "fast"), (ON_CPU, "slow")):
        registry = Registry()
        with pytest.warns(UserWarning, match=f"wrong is skipped, and doubling .* uses {wanted}: its result") as caught:
            assert [registry.choose(path, case).name for _ in range(2)] == [wanted] * 2
        assert len(caught) == 1 and registry.used() == {LABEL: wanted}


@pytest.mark.parametrize("stage", ["loading", "comparing", "timing"])
def test_a_kernel_that_raises_is_skipped_with_one_warning(stage):
    def fail_at(now):
        if now == stage:
            raise RuntimeError("out of resources\nand much more")

    def kernel(x):
        fail_at("comparing" if x == 3 else "timing")
        return 2 * x

    path = path_of(Candidate("broken", lambda _: fail_at("loading") or kernel), taking("sound"))
    with pytest.warns(UserWarning, match="broken is skipped.*: RuntimeError: out of resources$") as caught:
        assert Registry().choose(path, ON_GPU).name == "sound"
    assert len(caught) == 1


def test_a_missing_package_is_named_only_if_the_reference_must_serve():
    absent = taking("absent", package=Package("no_such_package", "pip install it"))
    with pytest.warns(UserWarning, match="uses plain: it is not installed. To get it: pip install it"):
        assert Registry().choose(path_of(absent), ON_GPU).name == "plain"
    with warnings.catch_warnings(action="error"):
        assert Registry().choose(path_of(absent, taking("other")), ON_GPU).name == "other"


def test_a_recorded_kernel_displaces_a_faster_one_and_its_absence_is_reported():
    registry, path = Registry(), path_of(taking("fast"), taking("slow", 0.02))
    assert registry.choose(path, ON_GPU).name == "fast"
    for recorded, wanted in (({LABEL: "slow"}, "slow"), ({}, "fast")):
        registry.begin_run(recorded)
        assert not registry.used() and registry.choose(path, ON_GPU).name == wanted
    for recorded in ("gone", "plain"):
        registry.begin_run({LABEL: recorded})
        with pytest.warns(UserWarning, match=f"began with {recorded}, but the usable kernels have changed"):
            assert registry.choose(path, ON_GPU).name == "fast"


def test_a_compilers_reason_is_kept():
    def compile_kernel():
        raise RuntimeError("at 36:21:\n    scores = f(x)\n    ^") from TypeError("at 3:4:\n    if x:\n    ^\nno floats")

    assert probing.why_unusable(compile_kernel) == "TypeError: no floats"


def test_a_first_use_inside_a_checkpoint_leaves_its_graph_alone():
    @torch.enable_grad()
    def agrees(kernel, _case):
        x = torch.tensor(3.0, requires_grad=True)
        return torch.autograd.grad(kernel(x * x), x)[0] == 12

    registry, path, x = Registry(), path_of(taking("only"), agrees=agrees), torch.tensor(2.0, requires_grad=True)
    checkpoint(lambda x: registry.choose(path, ON_CPU)(x * x), x, use_reentrant=False).backward()
    assert x.grad == 8 and registry.used() == {LABEL: "only"}
