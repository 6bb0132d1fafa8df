"""The API's tests of edge cases use short rows. Here they run again on the kernels for long rows."""

# ruff: noqa: F401

import pytest

from ..api.test_adjustments import (
    test_a_ban_may_repeat_any_id,
    test_a_banned_token_stays_banned,
    test_adjustments_broadcast_over_leading_dimensions,
    test_invalid_adjustments_mark_their_row,
    test_one_mask_broadcasts_to_all_rows_and_may_cover_padding,
)
from ..api.test_dropins import (
    test_softmax_takes_tiny_and_per_row_temperatures,
    test_softmax_treats_nan_and_infinities_as_torch_does,
    test_topk_orders_special_values_as_torch_does,
)
from ..api.test_filters import (
    test_adjacent_floats_are_distinguished,
    test_marked_rows_are_nan,
    test_ties_do_not_depend_on_the_batch,
)
from ..api.test_logprobs import (
    test_greedy_rows_and_extreme_values,
    test_marked_rows_are_nan_and_have_no_gradient,
    test_padding_rows_are_not_validated,
)
from ..api.test_sample import (
    test_any_strides,
    test_edge_case_rows_keep_exactly_the_expected_tokens,
    test_invalid_rows_are_marked_and_the_others_unaffected,
    test_seeded_tokens_are_those_of_version_0_1,
    test_the_widest_float32_range_does_not_overflow,
    test_values_outside_a_view_are_not_read,
)
from ..api.test_sample_with_logprobs import (
    test_infinite_logits_have_equal_probability,
    test_marked_rows,
    test_raw_and_tempered_differ,
)
from ..support.backends import patch_launch_code

pytestmark = pytest.mark.slow


@pytest.fixture
def device(kernel_device, launches, monkeypatch):
    from fastsample._triton import reduction

    for name in ("MAX_SHORT_ROW", "MAX_SHORT_ROW_AT_LARGE_K", "MAX_REGISTER_ROW"):
        # Collecting candidates is valid only above the real limit, which `reduction` keeps.
        patch_launch_code(monkeypatch, name, 0, skipped_module=reduction)
    yield kernel_device
    assert not [launch.name for launch in launches if "short" in launch.name]
