from hypothesis import given
from hypothesis import strategies as st

from longstraw.specs.layers import LayerPlan, LayerSpec
from longstraw.specs.placement import StateShape, TierBudget

PLAN = LayerPlan((LayerSpec("attention", paged_per_token=5), LayerSpec("recurrent", carried_fp32=3)), 2, 8, 8)


@given(
    tokens=st.integers(0, 200),
    exact=st.booleans(),
    ratio=st.none() | st.floats(0, 1),
    capsule_bytes=st.none() | st.integers(0, 8000),
    host_bytes=st.integers(0, 8000),
)
def test_each_tier_is_filled_to_its_limit_and_no_further(tokens, exact, ratio, capsule_bytes, host_bytes):
    found = TierBudget(ratio, capsule_bytes, host_bytes).assign_tiers(StateShape(PLAN, 2, tokens, 4, 8, exact))

    def held(start, stop=tokens, gradient=True):
        positions = range(start, stop)
        earlier_boundaries = sum(position % 4 == 3 and position < tokens - 1 for position in positions)
        return len(positions) * (10 + 20 * (exact and gradient)) + 12 * exact * earlier_boundaries

    def fits_device(start):
        within_share = ratio is None or held(start, gradient=False) + 12 <= ratio * (held(0, gradient=False) + 12)
        return within_share and (capsule_bytes is None or held(start) + 12 <= capsule_bytes)

    def page_before(start):
        return (start - 1) // 8 * 8

    assert found.device_start == tokens or fits_device(found.device_start)
    assert found.device_start == 0 or not fits_device(page_before(found.device_start))
    assert held(found.host_start, found.device_start) <= host_bytes
    assert found.host_start == 0 or held(page_before(found.host_start), found.device_start) > host_bytes
    assert found.bytes_with_gradient["disk"] == held(0, found.host_start)
