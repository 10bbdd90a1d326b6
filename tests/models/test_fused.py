"""When the fused forwards apply, and what they save. The exactness tests cover their gradients."""

from dataclasses import replace

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

from longstraw.models.fused import frozen
from longstraw.models.fused.find import FusedForwards
from longstraw.models.fused.gated import fused_mlp
from longstraw.models.fused.lora import FusedLora
from longstraw.models.fused.norm import fused_norm
from longstraw.models.fused.projections import decoding_projections
from tests.tiny import engine_error, random_ids, read_rows, tiny_config, tiny_model


@pytest.mark.parametrize(
    ("family", "mlp", "norm"),
    [
        ("llama", True, True),
        ("qwen3", True, True),
        ("qwen3_5_text", True, False),
        ("gemma", False, False),  # its norm multiplies by 1 + weight
        ("cohere", True, False),  # its norm subtracts the mean
        ("olmo2", True, False),  # its norm has Llama's formula, but rounds once in 16 bits and not twice
    ],
)
def test_only_modules_with_the_same_arithmetic_are_fused(family, mlp, norm):
    modules = FusedForwards().find(tiny_model(family).modules())
    assert (any(map(fused_mlp, modules)), any(map(fused_norm, modules))) == (mlp, norm)


def test_a_subclass_with_its_own_forward_is_left_alone():
    class Doubled(LlamaMLP):
        def forward(self, x):
            return 2 * super().forward(x)

    assert not FusedForwards().find([Doubled(tiny_config())])


@pytest.mark.parametrize("lora", [True, False])
def test_the_mlps_graph_does_not_hold_its_product(lora):
    mlp, products = next(filter(fused_mlp, tiny_model(lora=lora).modules())), []
    mlp.down_proj.register_forward_pre_hook(
        lambda _, x: products.append(torch.UntypedStorage._weak_ref(x[0].untyped_storage()))
    )
    x = torch.randn(2, 3, 32, requires_grad=True)
    stock, fused = mlp(x), fused_mlp(mlp)(x)
    assert [torch.UntypedStorage._expired(product) for product in products] == [False, True]
    leaves = [x, *(weight for weight in mlp.parameters() if weight.requires_grad)]
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), leaves) for out in (fused, stock)))


@pytest.mark.parametrize("copies_weights", [False, True])
def test_a_small_update_reaches_the_sampler_in_16_bits(copies_weights):
    """Merged into weights of 1, the update would round away. Their own product with this input is 0."""
    layer = next(filter(FusedLora.of, tiny_model(lora=True).bfloat16().modules()))
    lora = FusedLora.of(layer)
    with torch.no_grad():
        lora.weight.fill_(1)
        lora.up.mul_(1e-3)
        x = torch.tensor([1.0, -1.0]).repeat(4, 16).bfloat16()
        ((_, forward),) = decoding_projections(list(layer.modules()), {layer: lora}, 4, copies_weights)
        wanted = x.float() @ lora.down.float().T @ lora.up.float().T * lora.scaling
        assert (forward(x) - wanted).norm() < 0.02 * wanted.norm()


def test_sampling_from_merged_weights_changes_only_rounding(train):
    runs = [train(model=tiny_model(lora=True), merge_lora=merges)[1] for merges in (True, False)]
    merged, apart = (read_rows(run.output_dir / "samples.jsonl") for run in runs)
    assert merged == apart
    assert all(
        line["sampling/sampling_logp_difference/max"] < 1e-4 for line in read_rows(runs[0].output_dir / "metrics.jsonl")
    )


def test_a_hook_on_an_adapters_dropout_is_honoured():
    model = tiny_model(lora=True)
    next(filter(FusedLora.of, model.modules())).lora_dropout["default"].register_forward_hook(
        lambda *given: 2 * given[2]
    )
    assert engine_error(model, random_ids(20), [random_ids(3)]) < 1e-4


def test_the_gradient_is_exact_with_frozen_weights_multiplied_by_onednn(monkeypatch):
    calls, packed_linear = [], frozen.packed_linear
    onednn = replace(frozen.FROZEN_PRODUCTS.candidates[0], suits=lambda _: torch.backends.mkldnn.is_available())
    monkeypatch.setattr(frozen, "FROZEN_PRODUCTS", replace(frozen.FROZEN_PRODUCTS, candidates=[onednn]))
    monkeypatch.setattr(frozen, "_LEAST_WEIGHTS", 0)
    monkeypatch.setattr(frozen, "packed_linear", lambda *given: calls.append(1) or packed_linear(*given))
    for family in ("qwen2", "gpt2"):
        model = tiny_model(family, lora=True)
        assert engine_error(model, random_ids(70), [random_ids(20, seed=1)], chunk_size=32, page_size=32) < 1e-4
    assert bool(calls) == torch.backends.mkldnn.is_available()

    overlapping, x = torch.randn(40).as_strided((20, 20), (1, 1)), torch.randn(16, 20)  # as a shard's stand-in is
    torch.testing.assert_close(frozen.frozen_linear(x, overlapping, None), x @ overlapping.T)
