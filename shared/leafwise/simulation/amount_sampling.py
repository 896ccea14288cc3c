"""Lognormal amounts for simulated counts, in a time that does not depend on the number of units."""

import numpy as np

from leafwise.core.arrays import BoolArray, FloatArray, IntArray
from leafwise.data.counts import Counts
from leafwise.data.observations import compute_spend
from leafwise.simulation.market import Market

# A normal distribution on a grid. It reaches far enough to keep the variance of a heavy tail.
_Z_SCORES = np.linspace(-5, 9, 57)
_Z_PROBABILITIES = np.exp(-(_Z_SCORES**2) / 2) / np.exp(-(_Z_SCORES**2) / 2).sum()


def sample_amount_counts(
    market: Market,
    units: IntArray,
    conversions: IntArray,
    batch: int,
    rng: np.random.Generator,
) -> Counts:
    """Draw an amount for each conversion of `batch`, and return a row per cell and amount.

    Args:
        market: A market with amounts.
        units: The units by (randomized, context, offer).
        conversions: Their conversions, with the same shape.
        batch: The batch index.
        rng: The source of the amounts.
    """
    cells = np.nonzero(units)
    z_counts = rng.multinomial(conversions[cells], _Z_PROBABILITIES)
    # The last column has each cell's unconverted units.
    sizes = np.column_stack([z_counts, (units - conversions)[cells]]).astype(float)
    cell_indices, z_indices = np.nonzero(sizes)
    randomized, contexts, offers = (axis[cell_indices] for axis in cells)
    row_units: FloatArray = sizes[cell_indices, z_indices]
    is_converted: BoolArray = z_indices < len(_Z_SCORES)
    row_conversions = row_units * is_converted
    amounts = market.compute_amounts(contexts, offers, np.append(_Z_SCORES, 0.0)[z_indices])
    costs = compute_spend(market.experiment, offers, 1.0, None)
    return Counts(
        covariates=market.encoded_contexts[contexts],
        offer=offers,
        batch=np.full(len(offers), batch),
        randomized=randomized == 1,
        units=row_units,
        conversions=row_conversions,
        spend=row_units * costs,
        spend_squared=row_units * costs**2,
        converted_spend=row_conversions * costs,
        value=row_conversions * amounts,
        value_squared=row_conversions * amounts**2,
    )
