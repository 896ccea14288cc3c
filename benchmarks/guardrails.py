"""Measure how often a guardrail suspends a harmless offer, and how soon a harmful one."""

import numpy as np

from leafwise.policy.rate_bounds import compute_lower_bounds
from leafwise.statistics.confidence_sequences import ALPHA

CHECKS_PER_BATCH = 20
HARM_RATIO = 3.5


def simulate_suspension(rng, rates, max_increase, *, offer_share, check_size, check_count, alpha):
    """Return the mean units per offer at the first violation, or infinity if there is none."""
    offer_units = rng.binomial(2 * check_size, offer_share, check_count)
    new_units = np.column_stack([2 * check_size - offer_units, offer_units])
    events, units = (
        counts.reshape(-1, CHECKS_PER_BATCH, 2).cumsum(axis=1, dtype=float)
        for counts in (rng.binomial(new_units, rates), new_units)
    )
    for check in range(check_count):
        batch, index = divmod(check, CHECKS_PER_BATCH)
        observed = (np.vstack([sums[:batch, -1], sums[batch, index]]) for sums in (events, units))
        if compute_lower_bounds(*observed, alpha)[-1] > max_increase:
            return (check + 1) * check_size
    return np.inf


def main():
    rng = np.random.default_rng(1)
    print("rate, max_increase, offer's share: false suspensions in 400 runs of 100 checks")
    for rate, max_increase, share in [
        (0.001, 0, 0.5),
        (0.001, 0.002, 0.5),
        (0.001, 0, 0.1),
        (0.02, 0, 0.5),
        (0.3, 0, 0.5),
    ]:
        options = {"offer_share": share, "check_size": 1_000, "check_count": 100, "alpha": ALPHA}
        rates = [rate, rate + max_increase]
        sizes = [simulate_suspension(rng, rates, max_increase, **options) for _ in range(400)]
        print(f"{rate}, {max_increase}, {share}: {np.isfinite(sizes).mean():.2%}")
    print("rate, max_increase: median and 90th percentile of the units per offer, of three offers")
    options = {"offer_share": 0.5, "check_size": 250, "check_count": 400, "alpha": ALPHA / 2}
    for rate, max_increase in [
        (0.001, 0),
        (0.001, 0.001),
        (0.002, 0.002),
        (0.004, 0.002),
        (0.01, 0.002),
    ]:
        rates = [rate, HARM_RATIO * rate]
        sizes = [simulate_suspension(rng, rates, max_increase, **options) for _ in range(150)]
        print(f"{rate}, {max_increase}: {np.quantile(sizes, [0.5, 0.9], method='higher')}")


if __name__ == "__main__":
    main()
