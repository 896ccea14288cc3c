"""The data quality checks of a report.

Each observation's offer is an independent draw, even where a unit has many observations. The tests
of the offers' shares and balance therefore need no correction for clustering.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel
from scipy.special import chdtrc

from leafwise.core.arrays import FloatArray, IntArray
from leafwise.data.counts import Counts
from leafwise.data.moments import Moments
from leafwise.experiment import Experiment
from leafwise.models import get_model
from leafwise.reporting.dataset import AnalysisDataset
from leafwise.reporting.totals import ExperimentTotals
from leafwise.statistics.clustering import ClusterJackknife
from leafwise.statistics.hypothesis_tests import compute_independence_p_value

CHECK_ALPHA = 0.001  # reports are read repeatedly, so false positives must be rare
STALE_POLICY_GRACE_SECONDS = 300.0

# The minimum expected counts for a chi-squared test.
_MIN_EXPECTED_CELL_COUNT = 5
_MIN_EXPECTED_GROUP_UNIT_COUNT = 10  # on the rarest offer, in a covariate group
_MIN_EXPECTED_CONVERSION_COUNT = 20  # in a batch

_MIN_DRIFT_RATIO = 1.25  # of the highest rate to the lowest


class CheckResult(BaseModel):
    name: str
    ok: bool
    message: str  # on failure, the observation and the remedy
    p_value: float | None = None


class _ChiSquaredTest(NamedTuple):
    description: str
    observed: FloatArray  # by offer, then no offer
    expected: FloatArray

    def compute_p_value(self) -> float | None:
        """Return the p-value of Pearson's test, or None if fewer than two cells remain.

        Cells with a small expected count are pooled, and dropped if the pool is still too small.
        """
        is_small = self.expected < _MIN_EXPECTED_CELL_COUNT
        observed = np.append(self.observed[~is_small], self.observed[is_small].sum())
        expected = np.append(self.expected[~is_small], self.expected[is_small].sum())
        if expected[-1] < _MIN_EXPECTED_CELL_COUNT:
            observed, expected = observed[:-1], expected[:-1]
        if len(expected) < 2:
            return None
        return float(chdtrc(len(expected) - 1, ((observed - expected) ** 2 / expected).sum()))


def check_covariate_balance(dataset: AnalysisDataset) -> CheckResult:
    """Test that the offers of the randomized units are independent of each covariate."""
    experiment = dataset.experiment
    counts = dataset.observations if experiment.has_no_offer_arm else dataset.offered_observations
    counts = counts.filter_rows(counts.randomized)
    if (is_no_offer := counts.offer == experiment.no_offer_index).any():
        # The arm may start late, after the population has shifted, so it is tested separately.
        samples = [
            counts.filter_rows(~is_no_offer),
            counts.filter_rows(np.isin(counts.batch, counts.batch[is_no_offer])),
        ]
    else:
        samples = [counts]
    results = [_check_sample_balance(experiment, sample, len(samples)) for sample in samples]
    return min(results, key=lambda result: 1.0 if result.p_value is None else result.p_value)


def _check_sample_balance(experiment: Experiment, counts: Counts, sample_count: int) -> CheckResult:
    offer_count = experiment.no_offer_index + 1
    totals = counts.sum_by_offer(counts.units, offer_count)
    if np.count_nonzero(totals) < 2 or not experiment.covariates:
        return CheckResult(name="balance", ok=True, message="There is nothing to compare yet.")
    min_group_size = _MIN_EXPECTED_GROUP_UNIT_COUNT * totals.sum() / totals[totals > 0].min()
    p_values = {}
    for covariate, values in zip(experiment.covariates, counts.covariates.T, strict=True):
        groups = _assign_groups(values, by_quartile=covariate.is_number)
        cell_count = (groups.max() + 1) * offer_count
        cells = np.bincount(groups * offer_count + counts.offer, counts.units, cell_count)
        table = cells.reshape(-1, offer_count).astype(np.float64)
        table = table[table.sum(axis=1) >= min_group_size]
        p_values[covariate.name] = compute_independence_p_value(table)
    worst_covariate = min(p_values, key=p_values.__getitem__)
    p_value = min(
        p_values[worst_covariate] * len(p_values) * sample_count, 1.0
    )  # Bonferroni correction
    message = "Randomized units got their offers regardless of their covariates."
    if p_value < CHECK_ALPHA:
        message = (
            "Among the units that are marked as randomized, the offer depends on "
            f"{worst_covariate!r}. The effects then confound the offers with their audiences. "
            "Distrust them, and mark as randomized only units whose offer was assigned at random."
        )
    return CheckResult(name="balance", ok=p_value >= CHECK_ALPHA, message=message, p_value=p_value)


def _assign_groups(values: FloatArray, *, by_quartile: bool) -> IntArray:
    """Return a group index per value, by level or by quartile. Missing values are group 0."""
    is_present = ~np.isnan(values)
    if by_quartile and is_present.any():
        quartiles = np.quantile(values[is_present], [0.25, 0.5, 0.75])
        values = quartiles.searchsorted(values).astype(float)
    return np.where(is_present, values + 1, 0).astype(np.int64)


def check_drift(dataset: AnalysisDataset) -> CheckResult:
    """Test that the conversion rate of the randomized units is constant across batches."""
    counts = dataset.offered_observations.filter_rows(dataset.offered_observations.randomized)
    batches, batch_indices = np.unique(counts.batch, return_inverse=True)
    # Each batch's expectation uses its own mix of offers, because controls can change the mix.
    offer_count = len(dataset.experiment.offers)
    offer_units = np.maximum(counts.sum_by_offer(counts.units, offer_count), 1e-9)
    offer_rates = counts.sum_by_offer(counts.conversions, offer_count) / offer_units
    row_rates = offer_rates[counts.offer]
    row_expectations = counts.units * row_rates
    observed = np.bincount(batch_indices, counts.conversions).astype(float)
    expected = np.bincount(batch_indices, row_expectations).astype(float)
    variance = np.bincount(batch_indices, row_expectations * (1 - row_rates)).astype(float)
    is_testable = (expected >= _MIN_EXPECTED_CONVERSION_COUNT) & (variance > 0)
    if is_testable.sum() < 2:
        return CheckResult(
            name="drift", ok=True, message="Too few batches have enough conversions for a test."
        )
    residuals = Moments.from_conversions(counts).apply_affine_transform(1.0, -row_rates)
    jackknife = ClusterJackknife(residuals, counts.cluster, (batch_indices, len(batches)))
    variance *= jackknife.compute_deviation_design_effects(CHECK_ALPHA)
    batches = batches[is_testable]
    rates = observed[is_testable] / expected[is_testable] * observed.sum() / counts.units.sum()
    statistic = ((observed - expected)[is_testable] ** 2 / variance[is_testable]).sum()
    p_value = float(chdtrc(is_testable.sum() - 1, statistic))
    ok = bool(p_value >= CHECK_ALPHA or rates.max() < _MIN_DRIFT_RATIO * rates.min())
    message = "The base rate is steady."
    if not ok:
        low, high = rates.argmin(), rates.argmax()
        message = (
            f"Randomized units converted at {rates[low]:.2%} in batch {batches[low]} and at "
            f"{rates[high]:.2%} in batch {batches[high]}. The effects are valid as averages over "
            "that time. If you know of no season or change that explains it, check your tracking."
        )
        if not get_model(dataset.experiment).handles_drift:
            model = dataset.experiment.model
            message += f" `model: {model}` does not allow for drift, and `model: bayes` does."
    return CheckResult(name="drift", ok=ok, message=message, p_value=p_value)


def check_sample_ratio(
    dataset: AnalysisDataset, *, has_adaptive_shares: bool = False
) -> CheckResult:
    """Test the units per offer against the offers' weights and the logged probabilities.

    An offer with no units is tested too. With `has_adaptive_shares`, a fully randomized batch after
    the first is not tested against the weights, because a design chose its shares.
    """
    tests = [
        *_generate_weight_tests(dataset, has_adaptive_shares),
        *_generate_probability_tests(dataset),
    ]
    results = [(p_value, test) for test in tests if (p_value := test.compute_p_value()) is not None]
    if not results:
        message = "Too few units were randomized or have a probability for a test."
        return CheckResult(name="sample_ratio", ok=True, message=message)
    min_p_value, (description, observed, expected) = min(results, key=lambda result: result[0])
    p_value = min(min_p_value * len(results), 1.0)  # Bonferroni correction
    message = "Each offer was served in its share."
    if p_value < CHECK_ALPHA:
        deviations = (observed - expected) ** 2 / np.maximum(expected, _MIN_EXPECTED_CELL_COUNT)
        index = int(deviations.argmax())
        name = [*map(repr, dataset.experiment.offer_names), "no offer"][index]
        message = (
            f"In {description}, {name} has {observed[index]:,.0f} units where "
            f"{expected[index]:,.0f} were expected. Distrust the effects until you find what drops "
            "or adds units, or set the offers' `weight` if their shares were meant to differ."
        )
    return CheckResult(
        name="sample_ratio", ok=p_value >= CHECK_ALPHA, message=message, p_value=p_value
    )


def _generate_weight_tests(
    dataset: AnalysisDataset, has_adaptive_shares: bool
) -> Iterator[_ChiSquaredTest]:
    """Test the uniform exploration sample against its shares, in each batch and then pooled."""
    cell_count = len(dataset.experiment.offers) + 1
    first_batch = min(dataset.observations_by_batch, default=0)
    tests = []
    for batch, counts in dataset.deflated_observations.group_by_batch():
        # A fully randomized batch with logged probabilities is tested against those instead.
        has_probabilities = not np.isnan(counts.probability).any()
        is_adaptive = has_adaptive_shares and batch > first_batch
        if counts.randomized.all() and (has_probabilities or is_adaptive):
            continue
        start_state = dataset.get_batch_start(batch)
        if start_state is not None and not start_state.has_constant_shares:
            continue
        observed = counts.sum_by_offer(counts.units * counts.randomized, cell_count)
        expected = observed.sum() * dataset.get_explore_shares(batch)
        tests.append(_ChiSquaredTest(f"batch {batch}'s randomized sample", observed, expected))
    yield from tests
    if len(tests) > 1:
        observed, expected = np.sum([(test.observed, test.expected) for test in tests], axis=0)
        yield _ChiSquaredTest("the randomized sample", observed, expected)


def _generate_probability_tests(dataset: AnalysisDataset) -> Iterator[_ChiSquaredTest]:
    """Test each batch against its logged probabilities, by segment if those vary in the batch."""
    cell_count = len(dataset.experiment.offers) + 1
    for batch, counts in dataset.deflated_observations.group_by_batch():
        counts = counts.filter_rows(~np.isnan(counts.probability) & ~counts.restricted)
        if test := _build_probability_test(f"batch {batch}", counts, cell_count):
            yield test
        elif counts.units.any():
            fit = dataset.get_fit_before_batch(batch)
            segments = dataset.assign_segments(fit, counts)
            for index in np.unique(segments).tolist():
                description = f"batch {batch}, among {fit.segments[index].rule}"
                segment_counts = counts.filter_rows(segments == index)
                if test := _build_probability_test(description, segment_counts, cell_count):
                    yield test


def _build_probability_test(
    description: str, counts: Counts, cell_count: int
) -> _ChiSquaredTest | None:
    """Return the test of `counts`, or None unless all rows share one distribution over offers."""
    probabilities = np.zeros(cell_count)
    probabilities[counts.offer] = counts.probability
    is_consistent = np.allclose(probabilities[counts.offer], counts.probability, rtol=1e-6, atol=0)
    if not is_consistent or not 0 < probabilities.sum() < 1.01:
        return None
    # The remaining mass goes to the offers with no units. A file may omit the rows with no offer.
    is_absent = np.append(probabilities[:-1] == 0, False)
    probabilities[is_absent] = max(1 - probabilities.sum(), 0) / max(is_absent.sum(), 1)
    observed = counts.sum_by_offer(counts.units, cell_count)
    expected = observed.sum() * probabilities / probabilities.sum()
    return _ChiSquaredTest(description, observed, expected)


def check_exposure_rates(dataset: AnalysisDataset) -> CheckResult:
    """Test that randomized units are exposed at the same rate for each non-control offer."""
    experiment, counts = dataset.experiment, dataset.offered_observations
    is_included = counts.randomized & (counts.offer != experiment.control_index)
    unit_counts = np.where(is_included, counts.units, 0.0)
    exposed_counts = unit_counts * counts.shown
    exposed = counts.sum_by_offer(exposed_counts, len(experiment.offers))
    unexposed = counts.sum_by_offer(unit_counts * ~counts.shown, len(experiment.offers))
    exposures = Moments(unit_counts, counts.conversions, exposed_counts, exposed_counts)
    jackknife = ClusterJackknife(exposures, counts.cluster, (counts.offer, len(experiment.offers)))
    design_effects = jackknife.compute_deviation_design_effects(CHECK_ALPHA)
    p_value = compute_independence_p_value(
        np.column_stack([exposed, unexposed]) / design_effects[:, None]
    )
    if unit_counts.any() and not exposed.any():
        message = (
            "No decision was shown, so the model has no data. If decisions set `defer`, send an "
            "impression event for each offer that is shown. Otherwise the clients reported "
            "fallbacks: check their `deadline` and their connection."
        )
        return CheckResult(name="show_rates", ok=False, message=message)
    message = "Offers are shown equally often once they are decided."
    if p_value < CHECK_ALPHA:
        with np.errstate(invalid="ignore"):
            rates = exposed / (exposed + unexposed)
        low, high = int(np.nanargmin(rates)), int(np.nanargmax(rates))
        message = (
            f"{experiment.offers[low].name!r} is shown {rates[low]:.0%} of the times that it is "
            f"decided, and {experiment.offers[high].name!r} {rates[high]:.0%}. The effects include "
            "that difference. If you did not expect it, check your bids, impression events and "
            "client fallbacks."
        )
    return CheckResult(
        name="show_rates", ok=p_value >= CHECK_ALPHA, message=message, p_value=p_value
    )


def check_stale_policy(is_overdue: bool) -> CheckResult:
    """Fail if the current batch `is_overdue` for closing."""
    message = "The policy is as recent as the spec requires."
    if is_overdue:
        message = (
            f"The batch has been due to close for over {STALE_POLICY_GRACE_SECONDS / 60:.0f} "
            "minutes. Check that modeling is running, and `failure` in the experiment's status."
        )
    return CheckResult(name="stale_policy", ok=not is_overdue, message=message)


def check_conflicting_assignments(totals: ExperimentTotals) -> CheckResult:
    """Check that no unit was assigned two offers."""
    conflict_count = totals.conflicting_assignment_count
    message = "No unit was assigned two offers."
    if conflict_count:
        message = (
            f"{conflict_count:,} units were assigned two offers; the allocator's earliest "
            "assignment is used. Check for impression events that name another offer than the one "
            "decided, and for outages of Redis."
        )
    return CheckResult(name="two_answers", ok=not conflict_count, message=message)


def check_unknown_values(totals: ExperimentTotals) -> CheckResult:
    """Check that the spec names every covariate value that was sent."""
    failures = [
        f"{values.covariate}: {values.unknown:,} units, such as {', '.join(values.examples)}"
        for values in totals.unrecognized_values
        if values.unknown
    ]
    message = "Every covariate value that was sent is in the spec."
    if failures:
        message = (
            f"Values that the spec does not name were routed as missing ({'; '.join(failures)}). "
            "Send them as the spec spells them."
        )
    return CheckResult(name="unknown_values", ok=not failures, message=message)
