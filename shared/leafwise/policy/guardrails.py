"""Evaluation of guardrails, and suspension of the offers that violate them."""

from collections.abc import Iterable, Mapping

import numpy as np
from pydantic import BaseModel

from leafwise.core.arrays import FloatArray, IntArray
from leafwise.core.fields import normalize_name
from leafwise.data.counts import Counts
from leafwise.data.moments import Moments
from leafwise.experiment import Experiment, Offer
from leafwise.experiment.guardrails import Guardrail, Violation
from leafwise.policy.design_shares import get_randomized_mask
from leafwise.policy.rate_bounds import compute_batch_weights, compute_lower_bounds
from leafwise.statistics.clustering import ClusterJackknife
from leafwise.statistics.confidence_sequences import ALPHA


class GuardrailResult(BaseModel):
    """One offer's rate of a guardrail's goal, minus the rate of `baseline`.

    A violation persists: if the latest data no longer shows it, the numbers are those that did.
    """

    goal: str
    offer: str
    baseline: str
    max_increase: float
    difference: float | None = None
    low: float | None = None  # anytime-valid, at 5% over all guardrails and offers
    high: float | None = None
    violated: bool = False  # `low` is above `max_increase`
    reason: str | None = None  # why `difference` is None


def evaluate_guardrails(
    experiment: Experiment, counts_by_goal: Mapping[str, Counts]
) -> list[GuardrailResult]:
    """Return a result for each guardrail and each offer other than the baseline.

    Args:
        experiment: The spec.
        counts_by_goal: The counts of each guardrail's goal, of which only the mature, randomized
            observations are used. A goal that is missing gets results with a `reason`.
    """
    baseline_index = experiment.control_index or 0
    offer_indices = [index for index in range(len(experiment.offers)) if index != baseline_index]
    alpha = ALPHA / max(len(experiment.guardrails) * len(offer_indices), 1)
    counts_by_key = {normalize_name(goal): counts for goal, counts in counts_by_goal.items()}
    results = []
    for guardrail in experiment.guardrails:
        counts = counts_by_key.get(normalize_name(guardrail.goal))
        table = None if counts is None else _GoalTable(experiment, guardrail, counts, alpha)
        for index in offer_indices:
            offer = experiment.offers[index]
            result = table.compare_offer(index) if table else None
            result = result or GuardrailResult(
                **guardrail.model_dump(),
                offer=offer.name,
                baseline=experiment.offers[baseline_index].name,
                reason="no batch has mature, randomized units of both offers"
                if table
                else "the data does not have this goal",
            )
            results.append(_restore_violation(result, offer, guardrail))
    return results


def suspend_violating_offers(
    experiment: Experiment, results: Iterable[GuardrailResult]
) -> Experiment:
    """Return `experiment` with each offer that has a violation in `results` suspended.

    A spec needs an active offer. If the baseline is retired and all the others violate a
    guardrail, the one that exceeds its limits least stays active.
    """
    violations: dict[int, list[GuardrailResult]] = {}
    for result in results:
        index = experiment.get_offer_index(result.offer)
        if result.violated and not experiment.offers[index].retired:
            violations.setdefault(index, []).append(result)

    def compute_excess(index: int) -> float:
        return max((result.difference or 0.0) - result.max_increase for result in violations[index])

    if violations.keys() >= set(experiment.active_offer_indices):
        del violations[min(experiment.active_offer_indices, key=compute_excess)]
    offers = list(experiment.offers)
    for index, offer_results in violations.items():
        known_goals = {normalize_name(violation.goal) for violation in offers[index].violations}
        added = [
            Violation(**result.model_dump(include=set(Violation.model_fields)))
            for result in offer_results
            if normalize_name(result.goal) not in known_goals
        ]
        offers[index] = offers[index].model_copy(
            update={"suspended": True, "violations": (*offers[index].violations, *added)}
        )
    return experiment.model_copy(update={"offers": tuple(offers)}) if violations else experiment


def _restore_violation(
    result: GuardrailResult, offer: Offer, guardrail: Guardrail
) -> GuardrailResult:
    """Apply a stored violation, which a check between two batch boundaries may have found."""
    stored = next(filter(guardrail.is_violated_by, offer.violations), None)
    if result.violated or stored is None:
        return result
    fields = stored.model_dump(exclude={"goal", "max_increase"})
    return result.model_copy(update=fields | {"violated": True, "reason": None})


class _GoalTable:
    """The randomized observations of one guardrail's goal, by (batch, offer)."""

    def __init__(
        self, experiment: Experiment, guardrail: Guardrail, counts: Counts, alpha: float
    ) -> None:
        counts = counts.select_mature().select_observations()
        is_random = get_randomized_mask(counts) if experiment.is_best_offer else counts.randomized
        counts = counts.filter_rows(is_random & (counts.offer != experiment.no_offer_index))
        counts = counts.deflate_repeat_views()
        batches, batch_indices = np.unique(counts.batch, return_inverse=True)
        keys = (batch_indices, max(len(batches), 1)), (counts.offer, len(experiment.offers))
        events = Moments.from_conversions(counts)
        self._sums = events.group_by(*keys)
        self._jackknife = ClusterJackknife(events, counts.cluster, *keys)
        self._baselines = _select_baselines(experiment, self._sums.units)
        self._offer_names = experiment.offer_names
        self._guardrail = guardrail
        self._alpha = alpha

    def compare_offer(self, offer: int) -> GuardrailResult | None:
        """Return the result of all batches, or of the first few if only those show a violation."""
        pairs = np.column_stack([self._baselines, np.full(len(self._baselines), offer)])
        has_units = (np.take_along_axis(self._sums.units, pairs, axis=1) > 0).all(axis=1)
        batches = np.flatnonzero(has_units & (self._baselines != offer))
        if not len(batches):
            return None
        latest = self._compare_batches(batches, pairs[batches])
        if latest.violated:
            return latest
        # A design effect only lowers a bound, so these are the only prefixes to examine.
        sums = self._sums[batches[:, None], pairs[batches]]
        bounds = compute_lower_bounds(sums.conversions, sums.units, self._alpha)
        ends = np.flatnonzero(bounds > self._guardrail.max_increase) + 1
        earlier = (self._compare_batches(batches[:end], pairs[batches[:end]]) for end in ends)
        return next((result for result in earlier if result.violated), latest)

    def _compare_batches(self, batches: IntArray, pairs: IntArray) -> GuardrailResult:
        """Compare the offers in `pairs`, which has a (baseline, offer) row per batch."""
        cells = (batches[:, None], pairs)
        sums = self._sums[cells]
        weights = compute_batch_weights(sums.units)
        coefficients = (weights / weights.sum())[:, None] * [-1, 1]
        design_effect = self._jackknife.compute_errors(coefficients, cells).compute_design_effect()
        events, units = sums.conversions / design_effect, sums.units / design_effect
        low = float(compute_lower_bounds(events, units, self._alpha)[-1])
        return GuardrailResult(
            **self._guardrail.model_dump(),
            offer=self._offer_names[pairs[-1, 1]],
            baseline=self._offer_names[pairs[-1, 0]],
            difference=(coefficients * events / units).sum(),
            low=low,
            high=-compute_lower_bounds(events[:, ::-1], units[:, ::-1], self._alpha)[-1],
            violated=low > self._guardrail.max_increase,
        )


def _select_baselines(experiment: Experiment, units: FloatArray) -> IntArray:
    """Return each batch's baseline: the control offer, or else the first that was being served."""
    index = experiment.control_index or 0
    if experiment.offers[index].is_active:
        return np.full(len(units), index)
    return np.asarray((units > 0).argmax(axis=1))
