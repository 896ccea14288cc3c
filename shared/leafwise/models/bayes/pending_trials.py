"""Reduces each pending trial to the part of a trial that has been observed, by context.

A context's delay curve is its offer's to the power θ, and log θ is an additive model of the
covariates. With u = F(delay) / F(age), −log u is then exponential with the rate θ, at any age.
"""

from dataclasses import replace

import numpy as np

from leafwise.core.arrays import FloatArray
from leafwise.data.counts import Counts
from leafwise.models.bayes.additive_model import fit_additive_model
from leafwise.models.bayes.binning import BinnedCounts
from leafwise.models.bayes.likelihood import RARE_EVENT_RATE
from leafwise.models.delays import DelayFit

_MAX_LOG_POWER = 1.5


def project_pending_trials(cells: BinnedCounts, counts: Counts, delays: DelayFit) -> BinnedCounts:
    """Return `cells` with effective trials as `units`. `counts` holds the rows of `cells`."""
    shares = delays.get_visible_shares(counts)
    powers = _fit_delay_powers(cells, counts, delays, shares)
    units = cells.sum_rows(delays.compute_effective_trials(counts, shares**powers))
    return replace(cells, units=units, unobserved_units=np.maximum(cells.units - units, 0))


def _fit_delay_powers(
    cells: BinnedCounts, counts: Counts, delays: DelayFit, visible_shares: FloatArray
) -> FloatArray | float:
    """Return θ for each row of `counts`."""
    if len(cells.bins) == 1:
        return 1.0
    rows = np.flatnonzero(counts.conversions)
    start, end = delays.compute_delay_quantiles(counts.filter_rows(rows))
    start, end = (np.clip(edge / visible_shares[rows], 1e-12, 1.0) for edge in (start, end))
    # u is only known to lie in (start, end). These events give the exact score at θ = 1: one for a
    # narrow interval, and none for an immediate conversion, whose `start` is 0.
    ratios = np.minimum(start / end, 1 - 1e-6)
    events = np.nan_to_num(ratios * np.log(ratios) / (ratios - 1))
    waits = np.nan_to_num(-np.log(end))
    conversions, exposures = (
        cells.sum_rows(counts.conversions[rows] * measure, rows) for measure in (events, waits)
    )
    selected = np.flatnonzero(exposures + conversions > 0)
    exposures = np.maximum(exposures, 10 * RARE_EVENT_RATE * conversions)
    if conversions.sum() < 1:
        return 1.0
    converted = cells.select_cells(
        selected, exposures[selected] / RARE_EVENT_RATE, conversions[selected]
    )
    offer_rates = (converted.sum_by_offer(converted.conversions) + 1) / (
        converted.sum_by_offer(converted.units) + 1 / RARE_EVENT_RATE
    )
    curves = fit_additive_model(converted, np.log(offer_rates)[converted.offer])
    log_powers = np.zeros(len(cells))
    for codes, table in zip(cells.codes, curves.effect_tables, strict=False):
        if table.any():
            log_powers += table[codes, cells.offer]
    return np.asarray(np.exp(log_powers.clip(-_MAX_LOG_POWER, _MAX_LOG_POWER))[cells.row_cells])
