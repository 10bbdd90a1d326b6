"""The Triton kernels against their formulas: under Triton's interpreter, or on a GPU where there is one."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from longstraw.kernels.registry import Case
from tests.gpu.stand_in import H100

pytest.importorskip("triton")
from longstraw.kernels.triton import tiles
from tests.kernels import formulas
from tests.kernels.interpreter import quick_device_calls

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
# The interpreter's products in bfloat16 are wrong. On a GPU the kernels are used only in 16 bits.
in_each_type = pytest.mark.parametrize(
    "dtype",
    [pytest.param(torch.bfloat16, marks=pytest.mark.cuda)] if ON_GPU else [torch.float32, torch.float16],
    ids=str,
)
# On a GPU all cases run.
by_default = (lambda *_: lambda test: test) if ON_GPU else pytest.mark.default_cases
few = settings(max_examples=3)
PAGES = st.lists(st.sampled_from([0, 1, 33, 70]), max_size=2)


@pytest.fixture(autouse=True, scope="module")
def _with_a_gpus_properties():
    with pytest.MonkeyPatch.context() as patch, quick_device_calls():
        if not ON_GPU:
            patch.setattr(torch.cuda, "get_device_properties", lambda _: H100)
        yield
    tiles.gpu_properties.cache_clear()


def assert_equal(found, wanted, dtype):
    tolerance = max(3 * torch.finfo(dtype).eps, 1e-5)
    for ours, right in zip(found, wanted, strict=True):
        assert ours.shape == right.shape
        assert (ours - right).norm() <= tolerance * max(right.norm(), 0.05 * right.numel() ** 0.5)


@by_default("64-1-None-torch.float32", "96-3-1.5-torch.float16", "256-2-1.5-torch.float32")
@in_each_type
@pytest.mark.parametrize(("width", "group", "softcap"), [(64, 1, None), (96, 3, 1.5), (128, 4, None), (256, 2, 1.5)])
@few
@given(
    batch=st.integers(1, 2),
    tokens=st.sampled_from([1, 17, 64, 131]),
    pages=PAGES,
    window=st.sampled_from([None, 1, 20, 100]),
    has_sinks=st.booleans(),
)
@example(batch=2, tokens=131, pages=[70, 0], window=None, has_sinks=False)
@example(batch=1, tokens=131, pages=[33, 70], window=100, has_sinks=True)
def test_a_chunks_attention(dtype, width, group, softcap, batch, tokens, pages, window, has_sinks):
    case = Case(DEVICE, dtype, width, width, group, softcap=softcap)
    assert_equal(*formulas.paged(case, batch, tokens, pages, window, has_sinks), dtype)


@by_default("256-256-6-None-torch.float32", "576-512-20-None-torch.float16", "96-96-3-1.5-torch.float32")
@in_each_type
@pytest.mark.parametrize(
    ("width", "value_width", "group", "softcap"),
    [(64, 64, 1, None), (96, 96, 3, 1.5), (128, 128, 4, None), (256, 256, 6, None), (576, 512, 20, None)],
)
@few
@given(
    own_tokens=st.lists(st.sampled_from([1, 2, 32, 33, 150]), min_size=2, max_size=4),
    strangers=st.integers(0, 1),
    prompt_tokens=st.sampled_from([0, 1, 70, 530]),
    window=st.sampled_from([None, 1, 40]),
)
@example(own_tokens=[150, 1, 33, 2], strangers=1, prompt_tokens=530, window=None)
@example(own_tokens=[150, 1, 33], strangers=0, prompt_tokens=70, window=60)
def test_decoding(dtype, width, value_width, group, softcap, own_tokens, strangers, prompt_tokens, window):
    case = Case(DEVICE, dtype, width, value_width, group, softcap=softcap, is_latent=width > value_width)
    assert_equal(*formulas.decoded(case, own_tokens, strangers, prompt_tokens, window), dtype)


@by_default("64-64-1-torch.float32", "256-192-5-torch.float32", "576-512-70-torch.float16")
@in_each_type
@pytest.mark.parametrize(("width", "value_width", "heads"), [(64, 64, 1), (256, 192, 5), (576, 512, 70)])
@few
@given(batch=st.integers(1, 2), tokens=st.integers(1, 4), pages=PAGES, count=st.sampled_from([1, 9, 70]))
@example(batch=2, tokens=3, pages=[70, 0, 33], count=70)
def test_sparse_attention(dtype, width, value_width, heads, batch, tokens, pages, count):
    case = Case(DEVICE, dtype, width, value_width, heads)
    assert_equal(*formulas.sparse(case, batch, tokens, pages, count), dtype)


@in_each_type
@pytest.mark.parametrize(("width", "heads"), [(64, 1), (128, 5), (256, 3)])
@few
@given(batch=st.integers(1, 2), queries=st.sampled_from([1, 70]), keys=st.sampled_from([1, 130]), shares=st.booleans())
@example(batch=2, queries=70, keys=130, shares=False)
def test_the_indexers_scores(dtype, width, heads, batch, queries, keys, shares):
    case = Case(DEVICE, dtype, width, group=heads)
    assert_equal(*formulas.index_scores(case, batch, queries, keys, shares), torch.float32)
