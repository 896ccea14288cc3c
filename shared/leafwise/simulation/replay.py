"""Replay of a past randomized experiment as a stream of units.

Units are downsampled until every offer is equally likely to have been logged. A unit is then kept
if its logged offer equals the new policy's decision, which has probability 1 / (offer count) for
any decision. The kept units are therefore an unbiased sample of the new policy's traffic.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from leafwise.core.arrays import BoolArray, FloatArray, IntArray
from leafwise.core.errors import BadInput, LimitExceededError
from leafwise.data.amounts import cap_amounts, impute_amounts
from leafwise.data.auto_settings import resolve_auto_settings
from leafwise.data.contexts import Context, decode_contexts
from leafwise.data.counts import Counts
from leafwise.experiment import Experiment
from leafwise.files import Observations
from leafwise.simulation.profit_totals import compute_gross_profit

MAX_REPLAY_UNIT_COUNT = 20_000_000


@dataclass(frozen=True)
class ReplaySample:
    """The downsampled units, in random order.

    Attributes:
        experiment: The spec, with its automatic settings resolved from the replayed rows.
        observations: The past experiment's rows, without its repeat trials.
        row_indices: Each unit's row in `observations`.
        converted: Whether each unit converted on its logged offer.
        guardrail_conversions: By each guardrail's goal, whether each unit reached that goal.
        no_offer_mask: The units to keep if the decision is no offer. None if rows have logged it.
        uniform_rates: Each offer's conversion rate, estimated from all rows.
        uniform_revenues: Each offer's counted amount per unit, estimated likewise.
        uniform_spend: The spend per unit under uniform allocation.
        row_costs: Each row's spend per unit, or NaN where that is the spec's cost.
        row_amounts: Each row's amount per conversion, or NaN if it has none.
        counted_row_amounts: The same, capped and imputed.
    """

    experiment: Experiment
    observations: Observations
    row_indices: IntArray
    converted: BoolArray
    guardrail_conversions: dict[str, BoolArray]
    no_offer_mask: BoolArray | None
    uniform_rates: FloatArray
    uniform_revenues: FloatArray
    uniform_spend: float
    row_costs: FloatArray
    row_amounts: FloatArray
    counted_row_amounts: FloatArray

    @classmethod
    def from_observations(
        cls, experiment: Experiment, history: Observations, rng: np.random.Generator
    ) -> Self:
        """Expand `history` to a unit per impression, then downsample and shuffle with `rng`.

        Raises:
            BadInput: `history` is too large, or lacks randomized units for some offer.
        """
        experiment, history = _select_rows(experiment, history)
        row_sizes = np.rint(history.units).astype(np.int64)
        unit_count = int(row_sizes.sum())
        if unit_count > MAX_REPLAY_UNIT_COUNT:
            raise LimitExceededError(
                f"replay takes at most {MAX_REPLAY_UNIT_COUNT:,} units, not {unit_count:,}"
            )
        weights = _compute_inverse_propensities(experiment, history)
        row_indices = np.repeat(np.arange(len(row_sizes)), row_sizes)
        offsets_in_row = np.arange(unit_count) - (np.cumsum(row_sizes) - row_sizes)[row_indices]
        # The uniform draw rounds a row's fractional conversions without bias.
        converted = offsets_in_row + rng.random(unit_count) < history.conversions[row_indices]
        is_sampled = rng.random(unit_count) * weights.max() < weights[row_indices]
        order = rng.permutation(np.flatnonzero(is_sampled))

        def sample_goal_conversions(goal: str) -> BoolArray:
            rates = history.secondary[goal] / np.maximum(history.units, 1)
            return np.asarray(rng.random(len(order)) < rates[row_indices[order]])

        offer_count = len(experiment.offers)
        spend = history.compute_spend(experiment)
        amounts, counted_amounts = _compute_row_amounts(experiment, history)
        measures = (
            history.units,
            history.conversions,
            history.conversions * counted_amounts,
            spend,
        )
        units_by_offer, conversions_by_offer, revenue_by_offer, spend_by_offer = (
            np.bincount(history.offer, weights * measure, offer_count)[:offer_count]
            for measure in measures
        )
        no_offer_mask = None
        if (history.offer < offer_count).all():
            no_offer_mask = rng.integers(offer_count, size=len(order)) == 0
        goals = dict.fromkeys(guardrail.goal for guardrail in experiment.guardrails)
        # A replayed unit is shown once, so any other impression count needs an observed cost.
        is_shown_once = np.array_equal(history.count_impressions(), history.units)
        observed_spend = history.spend if is_shown_once else spend
        row_costs = np.full(len(history), np.nan)
        if observed_spend is not None:
            np.divide(observed_spend, history.units, out=row_costs, where=history.units > 0)
        return cls(
            experiment=experiment,
            observations=history,
            row_indices=row_indices[order],
            converted=converted[order],
            guardrail_conversions={
                goal: sample_goal_conversions(goal) for goal in goals if goal in history.secondary
            },
            no_offer_mask=no_offer_mask,
            uniform_rates=np.asarray(conversions_by_offer / units_by_offer),
            uniform_revenues=np.asarray(revenue_by_offer / units_by_offer),
            uniform_spend=float((spend_by_offer / units_by_offer).mean()),
            row_costs=row_costs,
            row_amounts=amounts,
            counted_row_amounts=counted_amounts,
        )

    def __len__(self) -> int:
        return len(self.row_indices)

    def compute_uniform_profit(self, *, monetary: bool = False) -> float:
        """Return the profit per unit of uniform allocation. `monetary` sets `info_value` to 1."""
        gross_profit = compute_gross_profit(
            self.experiment, self.uniform_rates, self.uniform_revenues, monetary=monetary
        )
        return gross_profit / len(self.experiment.offers) - self.uniform_spend

    def get_match_mask(self, unit_indices: IntArray, decided_offers: IntArray) -> BoolArray:
        """Return which of `unit_indices` to keep, given the offer index decided for each."""
        is_match = decided_offers == self.get_logged_offers(unit_indices)
        if self.no_offer_mask is None:
            return np.asarray(is_match)
        is_no_offer = decided_offers == self.experiment.no_offer_index
        return np.where(is_no_offer, self.no_offer_mask[unit_indices], is_match)

    def get_logged_offers(self, unit_indices: IntArray) -> IntArray:
        return np.asarray(self.observations.offer[self.row_indices[unit_indices]])

    def get_contexts(self, unit_indices: IntArray) -> list[Context]:
        """Return the context of each of `unit_indices`."""
        rows = self.row_indices[unit_indices]
        return decode_contexts(self.experiment.covariates, self.observations.covariates[rows])

    def get_observed_costs(self, unit_indices: IntArray) -> FloatArray:
        """Return the spend on each of `unit_indices`, or NaN where that is the spec's cost."""
        return np.asarray(self.row_costs[self.row_indices[unit_indices]])


def _select_rows(experiment: Experiment, history: Observations) -> tuple[Experiment, Observations]:
    """Return the resolved spec, and the rows on which its offers can be compared.

    These include the rows with no offer if that is a measured arm, and was assigned at random.
    """
    rows = history.select_observations()
    if history.no_offer is not None:
        all_rows = Observations.concatenate([rows, history.no_offer.select_observations()])
        resolved = resolve_auto_settings(experiment, _count_converted_rows(all_rows))
        if resolved.has_no_offer_arm and all_rows.probability is not None:
            is_random = ~np.isnan(all_rows.probability)
            if all_rows.randomized is not None:
                is_random &= all_rows.randomized
            # In other batches, some units had no probability of getting no offer.
            batches = all_rows.batch[is_random & (all_rows.offer == experiment.no_offer_index)]
            if len(batches):
                return resolved, all_rows.filter_rows(np.isin(all_rows.batch, batches))
    return resolve_auto_settings(experiment, _count_converted_rows(rows)), rows


def _count_converted_rows(history: Observations) -> Counts:
    """Return the conversions and amounts of each row that has a conversion, in order."""
    rows = history.filter_rows(history.conversions > 0)
    value = np.zeros(len(rows)) if rows.value is None else rows.value
    sizes = rows.valued_conversions
    if sizes is None:
        sizes = rows.conversions * (value != 0)
    return Counts(
        covariates=np.empty((len(rows), 0)),
        offer=rows.offer,
        batch=rows.batch,
        units=rows.units,
        conversions=rows.conversions,
        value=value,
        value_squared=np.where(sizes > 1, np.nan, value**2),
        valued_conversions=sizes,
    )


def _compute_row_amounts(
    experiment: Experiment, history: Observations
) -> tuple[FloatArray, FloatArray]:
    """Return each row's amount per conversion: as reported or NaN, and as counted."""
    counts, is_converted = _count_converted_rows(history), history.conversions > 0
    reported, counted = np.full(len(history), np.nan), np.zeros(len(history))
    sizes = counts.valued_conversions
    reported[is_converted] = counts.value / np.where(sizes > 0, sizes, np.nan)
    counts = impute_amounts(experiment, cap_amounts(experiment, counts))
    counted[is_converted] = counts.value / counts.conversions
    return reported, counted


def _compute_inverse_propensities(experiment: Experiment, history: Observations) -> FloatArray:
    """Return 1 / the probability of each row's offer, or 0 for a row that was not randomized."""
    is_usable = history.units > 0
    if history.probability is None and history.randomized is not None:
        is_usable &= history.randomized
    if history.probability is not None:
        is_usable &= ~np.isnan(history.probability)
    if not is_usable.any():
        raise BadInput(" ".join(["the file has no randomized unit to replay.", *history.notes]))

    # Without logged probabilities, the propensities are the observed shares within each batch.
    labels = history.batch if history.probability is None else np.zeros_like(history.batch)
    batches, batch_indices = np.unique(labels, return_inverse=True)
    units = np.zeros((len(batches), len(experiment.offers) + 1))
    np.add.at(units, (batch_indices, history.offer), np.where(is_usable, history.units, 0.0))
    empty_cells = np.argwhere((units[:, :-1] == 0) & units.any(axis=1, keepdims=True))
    if len(empty_cells):
        batch_index, offer = empty_cells[0]
        location = f"batch {batches[batch_index]} of the file" if len(batches) > 1 else "the file"
        raise BadInput(
            f"{location} has no randomized unit on {experiment.offers[offer].name!r}, so that "
            "offer's profit cannot be estimated; remove it from the spec"
        )
    if history.probability is not None:
        return np.where(is_usable, 1 / history.probability, 0.0)
    batch_units = units.sum(axis=1)[batch_indices]
    offer_units = np.maximum(units, 1)[batch_indices, history.offer]
    return np.where(is_usable, batch_units / offer_units, 0.0)
