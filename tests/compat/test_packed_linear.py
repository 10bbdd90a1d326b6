import pytest
import torch
from torch.nn.functional import linear

from longstraw.compat.packed_linear import pack_weight, packed_linear


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
@pytest.mark.parametrize("layout", ["packed", "plain", "transposed"])
def test_onednn_multiplies_as_linear_does(layout):
    x, weight, bias = torch.randn(3, 1, 40), torch.randn(24, 40), torch.randn(24)
    given = {"packed": pack_weight(weight, 8), "plain": weight, "transposed": weight.t().contiguous().t()}[layout]
    torch.testing.assert_close(packed_linear(x, given, bias), linear(x, weight, bias))
