"""`leafwise demo`: a complete campaign against a simulated market."""

from collections.abc import Callable
from itertools import batched

import numpy as np
from pydantic import BaseModel

from leafwise.core.arrays import FloatArray, IntArray
from leafwise.data.window_fractions import round_window_fractions
from leafwise.reporting.schemas import Report
from leafwise.simulation.market import Market, UnitSample
from leafwise.simulation.profit_totals import ProfitTotals
from leafwise_services.campaigns.driver import BatchResult, CampaignDriver

_UNITS_PER_REQUEST = 5_000
_MEDIAN_DELAY_RANGE = (0.02, 0.08)  # from the first offer to the last, as fractions of `window`


class DemoResult(BaseModel):
    batches: list[BatchResult]
    profit: float
    money: float
    ab_test_profit: float  # of uniform allocation, on the same units
    ab_test_money: float
    report: Report


def run_demo(
    campaign: CampaignDriver,
    market: Market,
    seed: int,
    on_progress: Callable[[int, int], object] = lambda *_: None,
    on_batch_closed: Callable[[int], object] = lambda _: None,
) -> DemoResult:
    """Send units from `market` through `campaign`. The services never see the true rates.

    Args:
        campaign: The driver of the running experiment.
        market: The source of contexts and conversions.
        seed: The seed for the units and the uniform baseline.
        on_progress: Receives the batch index and the number of its units decided so far.
        on_batch_closed: Receives the batch index after the refit.
    """
    experiment, rng = campaign.experiment, np.random.default_rng(seed)
    outcome_rng = np.random.default_rng([seed, 1])  # for amounts and delays
    ab_test = ProfitTotals(experiment)
    median_delays = np.geomspace(*_MEDIAN_DELAY_RANGE, len(experiment.offers))

    def sample_amounts(units: UnitSample, offers: IntArray) -> FloatArray:
        # A unit with no offer does not convert, so it can have any offer's amount.
        offers = np.minimum(offers, len(experiment.offers) - 1)
        z_scores = outcome_rng.normal(size=len(offers))
        return market.compute_amounts(units.context_indices, offers, z_scores)

    def sample_delays(offers: IntArray) -> FloatArray:
        fractions = outcome_rng.lognormal(np.log(median_delays[offers]), 0.7)
        return round_window_fractions(fractions) * experiment.window_seconds

    def run_batch(batch: int, size: int) -> ProfitTotals:
        totals = ProfitTotals(experiment)
        on_progress(batch, 0)
        for indices in batched(range(size), _UNITS_PER_REQUEST, strict=False):
            unit_ids = [f"{experiment.name}:{batch}-{index:06}" for index in indices]
            units = market.sample_units(len(unit_ids), batch, rng)
            offers = campaign.request_decisions(unit_ids, units.contexts)
            converted = units.get_conversion_mask(offers)
            amounts = sample_amounts(units, offers)
            campaign.schedule_conversions(
                [unit_ids[index] for index in np.flatnonzero(converted)],
                amounts[converted].tolist() if experiment.uses_amounts else [],
                sample_delays(offers[converted]).tolist(),
            )
            totals.add_outcomes(offers, converted, amounts=amounts)
            uniform_offers = rng.integers(len(experiment.offers), size=len(unit_ids))
            ab_test.add_outcomes(
                uniform_offers,
                units.get_conversion_mask(uniform_offers),
                amounts=sample_amounts(units, uniform_offers),
            )
            on_progress(batch, totals.unit_count)
        return totals

    sizes = experiment.batches.list_batch_sizes()
    batches = campaign.run_batches(sizes, run_batch, on_batch_closed)
    return DemoResult(
        batches=batches,
        profit=sum(batch.profit for batch in batches),
        money=sum(batch.money for batch in batches),
        ab_test_profit=ab_test.compute_profit(),
        ab_test_money=ab_test.compute_profit(monetary=True),
        report=campaign.get_report(),
    )
