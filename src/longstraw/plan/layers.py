"""The released import path of what `Layer.spec` and `layer_plan` return. They are defined in `specs/layers.py`."""

from longstraw.specs.layers import LayerPlan, LayerSpec, Pairs

__all__ = ["LayerPlan", "LayerSpec", "Pairs"]
