import numpy as np
import pytest

from leafwise.simulation.amount_sampling import sample_amount_counts
from leafwise.simulation.builtin_markets import AssumedAmounts, create_markets


@pytest.mark.parametrize("amount_sd", [0, 30, 200])
def test_sampled_amounts_have_assumed_mean_and_sd(amount_sd):
    [market] = create_markets(None, [0.5, 0.5], [], AssumedAmounts((40, 60), amount_sd))
    units = np.full((2, 1, 2), 10**12)
    counts = sample_amount_counts(market, units, units // 2, 3, np.random.default_rng(0))
    sizes, totals, squares = (
        counts.sum_by_offer(measure, 2)
        for measure in (counts.valued_conversions, counts.value, counts.value_squared)
    )
    assert (counts.units.sum(), sizes.tolist()) == (4e12, [1e12, 1e12])
    assert totals / sizes == pytest.approx((40, 60), rel=1e-4)
    variances = squares / sizes - (totals / sizes) ** 2
    assert variances == pytest.approx([amount_sd**2] * 2, rel=0.01, abs=1e-6)
