"""A public import path for the types that `Layer.spec` and `layer_plan` return. `specs/layers.py` defines them."""

from longstraw.specs.layers import LayerPlan, LayerSpec, Pairs

__all__ = ["LayerPlan", "LayerSpec", "Pairs"]
