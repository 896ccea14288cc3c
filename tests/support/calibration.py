"""Campaigns under the null hypothesis, and the report's error rates on them.

`benchmarks/calibration.py` runs these at full size.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv

from leafwise import Experiment, Policy
from leafwise.data.counts import Counts
from leafwise.files import Observations
from leafwise.models import fit_model
from leafwise.planning.targets import compute_target_shares
from leafwise.reporting.baselines import compare_greedy_baseline, compare_uniform_baseline
from leafwise.reporting.dataset import AnalysisDataset, BatchStartState
from leafwise.reporting.effects import estimate_average_effects, estimate_segment_effects
from leafwise.reporting.off_policy import evaluate_policy, evaluate_rule
from leafwise.reporting.target_policy import build_probability_function
from leafwise.segmentation.segments import Segmentation, assign_segments
from leafwise.simulation.campaign import run_campaign
from leafwise.statistics.hypothesis_tests import compute_fisher_p_value

UNIT_COUNT = 12_000
CONTEXTS = np.array(list(np.ndindex(2, 2)), float)


@dataclass(frozen=True)
class CalibrationCase:
    model: str = "bayes"
    batch_count: int = 4
    rate: float = 0.05
    cost: float = 0.01
    drift: float = 1.0  # the ratio of the final base rate to the initial one
    # Each offer's maximum conversion delay, in unit arrivals. The window covers all of them.
    max_delays: tuple[float, ...] = (0, 0, 0)
    has_repeat_views: bool = False
    is_audience_targeted: bool = False
    has_interim_analyses: bool = False


CASES = {
    "equal": CalibrationCase(has_interim_analyses=True),
    "drift": CalibrationCase(drift=2.5, has_interim_analyses=True),
    "delays": CalibrationCase(max_delays=(10, 800, 1_500), has_interim_analyses=True),
    "repeats": CalibrationCase(has_repeat_views=True),
    "bought": CalibrationCase(is_audience_targeted=True),
    "cart": CalibrationCase(model="cart"),
    "small": CalibrationCase(batch_count=12, rate=0.015, cost=0.001),
    "small, bought": CalibrationCase(
        batch_count=12, rate=0.015, cost=0.001, is_audience_targeted=True
    ),
}


class NullCampaign:
    """A simulated campaign whose offers have equal rates. Unit n arrives at time n."""

    def __init__(self, case: CalibrationCase, seed: int) -> None:
        self.case = case
        self.rng = np.random.default_rng(seed)
        self.batch_size = UNIT_COUNT // case.batch_count
        covariates = [{"name": name, "levels": ["no", "yes"]} for name in "pq"]
        self.experiment = Experiment.from_dict(
            {
                "name": "null",
                "goal": "y",
                "offers": list("abc"),
                "cost": case.cost,
                "model": case.model,
            }
            | {
                "covariates": covariates,
                "batches": {"size": self.batch_size, "count": case.batch_count},
            }
        )
        self.batch = np.arange(UNIT_COUNT) // self.batch_size
        self.rate = case.rate * case.drift ** np.linspace(-0.5, 0.5, UNIT_COUNT)
        self.converted = self.rng.random(UNIT_COUNT) < self.rate
        self.view_counts = np.ones(UNIT_COUNT)
        if case.has_repeat_views:
            self.view_counts = np.minimum(self.rng.zipf(2.5, UNIT_COUNT), 50)
        self.amounts = self.rng.lognormal(3, 0.8, UNIT_COUNT)
        self.context_index = np.zeros(UNIT_COUNT, int)
        self.offer = np.zeros(UNIT_COUNT, int)
        self.randomized = np.zeros(UNIT_COUNT, bool)
        self.probability = np.ones(UNIT_COUNT)
        self.fits = {}
        sizes = [self.batch_size] * case.batch_count
        run_campaign(
            sizes,
            self._fit_model(0),
            self._run_batch,
            lambda _, policies: self._fit_model(len(policies)),
            max_refit_count=case.batch_count - 1,
        )

    def _fit_model(self, batch: int) -> Segmentation:
        """Fit the model that allocates `batch`, on the units whose window has closed."""
        mature_count = max(batch * self.batch_size - max(self.case.max_delays), 0)
        counts = self.build_counts(mature_count, include_no_offer=False)
        self.fits[batch] = fit_model(self.experiment, counts)
        return self.fits[batch]

    def _run_batch(self, fit: Segmentation, batch: int, _: int) -> Policy:
        policy = Policy(self.experiment, fit, batch=batch, salt="")
        if self.case.is_audience_targeted:
            self._target_audiences(policy, self.batch == batch)
        else:
            self._assign_per_request(policy, self.batch == batch)
        return policy

    def build_counts(self, unit_count: float, *, include_no_offer: bool = True) -> Counts:
        """Return the counts of the first `unit_count` units."""
        is_served = self.offer < 3
        history = Observations(
            covariates=CONTEXTS[self.context_index],
            offer=self.offer,
            batch=self.batch,
            randomized=self.randomized,
            probability=None if self.case.is_audience_targeted else self.probability,
            units=np.ones(len(is_served)),
            conversions=(self.converted & is_served).astype(float),
            spend=np.where(is_served, self.case.cost * self.view_counts, 0.0),
            value=np.where(self.converted & is_served, self.amounts, 0.0),
        )
        is_included = (np.arange(len(is_served)) < unit_count) & (is_served | include_no_offer)
        return history.filter_rows(is_included).counts(self.experiment)

    def _assign_per_request(self, policy: Policy, rows: np.ndarray) -> None:
        self.context_index[rows] = context_index = self.rng.integers(
            len(CONTEXTS), size=self.batch_size
        )
        segment = assign_segments(policy.fit.tree, self.experiment.covariates, CONTEXTS)[
            context_index
        ]
        self.randomized[rows] = is_randomized = self.rng.random(self.batch_size) < policy.gamma
        bounds = np.cumsum(policy.exploit_probabilities, axis=1)[segment, :3]
        exploit_offers = (bounds <= self.rng.random((self.batch_size, 1))).sum(axis=1)
        self.offer[rows] = offer = np.where(
            is_randomized, self.rng.integers(3, size=self.batch_size), exploit_offers
        )
        self.probability[rows] = policy.compute_segment_probabilities()[segment, offer]

    def _target_audiences(self, policy: Policy, rows: np.ndarray) -> None:
        segment = assign_segments(policy.fit.tree, self.experiment.covariates, CONTEXTS)
        cells, probabilities = [], []
        for target, share in compute_target_shares(policy):
            if not target.offer:
                continue
            context_indices = np.flatnonzero(target.randomized | (segment == target.segment))
            cells += [
                (context_index, "abc".index(target.offer), target.randomized)
                for context_index in context_indices
            ]
            probabilities += [share / len(context_indices)] * len(context_indices)
        sampled_cells = self.rng.choice(
            cells, self.batch_size, p=np.array(probabilities) / sum(probabilities)
        )
        self.context_index[rows], self.offer[rows], self.randomized[rows] = sampled_cells.T


def find_errors(case: CalibrationCase, seed: int) -> dict[str, bool | None]:
    """Run one campaign, and return by statistic whether the report is in error.

    True is a false rejection or an interval that misses the true value. None is a missing value.
    """
    campaign = NullCampaign(case, seed)
    dataset = AnalysisDataset(
        campaign.experiment,
        campaign.build_counts(UNIT_COUNT),
        lambda batch: BatchStartState({}, campaign.fits.get(batch)),
    )
    mean_profit = campaign.rate.mean() - case.cost * campaign.view_counts.mean()
    errors = find_report_errors(dataset, None if case.is_audience_targeted else mean_profit)
    if case.has_interim_analyses:
        errors |= _find_interim_errors(campaign)
    return errors | _find_naive_errors(campaign, dataset)


def find_report_errors(
    dataset: AnalysisDataset, mean_profit: float | None
) -> dict[str, bool | None]:
    """Return the errors of a final report on offers that all earn `mean_profit` per observation.

    If `mean_profit` is None, off-policy values are omitted.
    """
    experiment = dataset.experiment
    errors = {}

    def record_errors(name, estimate, true_value=0.0, *, has_test=True):
        if has_test:
            errors[f"{name}: test"] = None if estimate.p_value is None else estimate.p_value <= 0.05
        errors[f"{name}: interval"] = (
            None if estimate.low is None else not estimate.low <= true_value <= estimate.high
        )

    for outcome in ("rate", "profit", "revenue"):
        effects = estimate_average_effects(experiment, dataset.observations, outcome, final=True)
        record_errors(f"Effect on {outcome}", effects[-1])
        errors[f"Effect on {outcome}: any pair, by Holm"] = _has_significant_effect(effects)
    segment_effects = estimate_segment_effects(dataset, "rate", final=True)
    record_errors("Segment effect", segment_effects[0])
    errors["Segment effect: any, by Holm"] = _has_significant_effect(segment_effects)
    record_errors("Uniform baseline", compare_uniform_baseline(dataset, final=True))
    record_errors("Greedy baseline", compare_greedy_baseline(dataset, final=True))
    if mean_profit is not None:
        rule = build_probability_function(
            experiment, lambda context: "a" if context["p"] == "yes" else "b"
        )
        for name, evaluation in (
            ("A rule's value", evaluate_rule(dataset, rule)),
            ("The policy's value", evaluate_policy(dataset, finished=True)),
        ):
            for method in ("ips", "snips", "doubly_robust"):
                estimate = getattr(evaluation, method)
                record_errors(f"{name}, {method}", estimate, mean_profit, has_test=False)
    return errors


def _has_significant_effect(effects) -> bool:
    return any(effect.significant for effect in effects)


def _find_interim_errors(campaign: NullCampaign) -> dict[str, bool]:
    """Return whether each statistic is in error at any interim analysis, one per 1,000 units."""
    errors = defaultdict(bool)
    for unit_count in range(1_000, UNIT_COUNT + 1, 1_000):
        counts = campaign.build_counts(unit_count)
        for outcome in ("rate", "profit"):
            effects = estimate_average_effects(campaign.experiment, counts, outcome, final=False)
            low, high = effects[-1].anytime_low, effects[-1].anytime_high
            prefix = f"Any interim analysis, {outcome}"
            errors[f"{prefix}: any pair is significant"] |= _has_significant_effect(effects)
            errors[f"{prefix}: sequence"] |= low is not None and not low <= 0 <= high
            if outcome == "rate":
                errors["Naive: Fisher's test at any interim analysis"] |= (
                    effects[-1].p_value or 1
                ) <= 0.05
    return errors


def _find_naive_errors(campaign: NullCampaign, dataset: AnalysisDataset) -> dict[str, bool]:
    """Return the errors of an analysis that pools all logged rows when the last unit arrives."""
    lags = (
        campaign.rng.random(UNIT_COUNT) * np.array([*campaign.case.max_delays, 0])[campaign.offer]
    )
    is_observed = campaign.converted & (np.arange(UNIT_COUNT) + lags < UNIT_COUNT)
    converted_views = np.where(is_observed, campaign.view_counts, 0)
    row_counts = np.bincount(campaign.offer, campaign.view_counts, 4)[[0, 2]]
    conversion_counts = np.bincount(campaign.offer, converted_views, 4)[[0, 2]]
    p_value = compute_fisher_p_value(conversion_counts, row_counts)

    counts = dataset.offered_observations
    cells = (counts.covariates @ [2, 1]).astype(int) * 3 + counts.offer
    alphas = 1 + np.bincount(cells, counts.conversions, 12)
    betas = 1 + np.bincount(cells, counts.units - counts.conversions, 12)
    best_cell = np.argmax(alphas / (alphas + betas))
    low, high = betaincinv(alphas[best_cell], betas[best_cell], [0.025, 0.975])
    return {
        "Naive: Fisher's test on all rows": p_value <= 0.05,
        "Naive: the best cell's posterior interval": not low <= campaign.rate.mean() <= high,
    }


def compute_error_rates(results: list[dict[str, bool | None]]) -> dict[str, tuple[float, int]]:
    """Return by statistic the error rate among the campaigns that report it, and their count."""
    rates = {}
    for name in results[0]:
        flags = [errors[name] for errors in results if errors[name] is not None]
        rates[name] = (np.mean(flags) if flags else np.nan, len(flags))
    return rates
