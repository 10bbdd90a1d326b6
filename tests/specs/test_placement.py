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
    budget = TierBudget(ratio, capsule_bytes, host_bytes)
    state = budget.place_state(StateShape(PLAN, 2, tokens, 4, 8, exact))
    left = budget.remaining_after(state)
    gradient = left.place_gradient(state)

    def state_bytes(start, stop=tokens):
        positions = range(start, stop)
        earlier_boundaries = sum(position % 4 == 3 and position < tokens - 1 for position in positions)
        return len(positions) * 10 + 12 * exact * earlier_boundaries

    def gradient_bytes(start, stop=tokens):
        return (stop - start) * 20 * exact

    def state_fits(start):
        within_share = ratio is None or state_bytes(start) + 12 <= ratio * (state_bytes(0) + 12)
        return within_share and (capsule_bytes is None or state_bytes(start) + 12 <= capsule_bytes)

    def gradient_fits(start):
        is_with_pages = start >= state.device_start or not exact
        return is_with_pages and (capsule_bytes is None or gradient_bytes(start) <= left.capsule_bytes)

    def page_before(start):
        return (start - 1) // 8 * 8

    cases = ((state, state_bytes, state_fits, host_bytes), (gradient, gradient_bytes, gradient_fits, left.host_bytes))
    for found, held, fits_device, on_host in cases:
        assert found.device_start == tokens or fits_device(found.device_start)
        assert found.device_start == 0 or not fits_device(page_before(found.device_start))
        assert held(found.host_start, found.device_start) <= on_host
        assert found.host_start == 0 or held(page_before(found.host_start), found.device_start) > on_host
        assert found.tier_bytes["disk"] == held(0, found.host_start)
