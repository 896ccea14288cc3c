"""Profit and regret of each allocation method, over simulated campaigns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self, get_args

import numpy as np
from msgspec.structs import replace
from pydantic import BaseModel
from scipy.special import stdtrit

from leafwise.core.arrays import FloatArray, IntArray
from leafwise.core.errors import BadInput, suggest_closest_name
from leafwise.data.amounts import cap_amounts
from leafwise.data.counts import Counts
from leafwise.experiment import Experiment
from leafwise.experiment.partial_spec import ModelName
from leafwise.files import Observations
from leafwise.models import fit_model
from leafwise.models.cart.amounts import OfferAmounts
from leafwise.policy import Policy
from leafwise.segmentation.segments import Arm, Segmentation, assign_segments
from leafwise.simulation.amount_sampling import sample_amount_counts
from leafwise.simulation.campaign import ProgressCallback, run_campaign, start_run_counter
from leafwise.simulation.market import Market

_DEFAULT_RUN_COUNT = 20

PolicyFactory = Callable[[Experiment, Counts, int], Policy]
"""Takes the spec, the counts of all earlier batches and a batch index, and returns its policy."""


def _build_model_policy(
    name: ModelName, experiment: Experiment, counts: Counts, batch: int
) -> Policy:
    experiment = experiment.with_model(name)
    return Policy(experiment, fit_model(experiment, counts), batch=batch, salt="")


def build_thompson_policy(experiment: Experiment, counts: Counts, batch: int) -> Policy:
    """Return a Beta-Bernoulli Thompson sampling policy, which ignores covariates."""
    fit = _fit_beta_posteriors(experiment, counts)
    return Policy(experiment.model_copy(update={"spread": 1.0}), fit, batch=batch, salt="")


def build_rollout_policy(experiment: Experiment, counts: Counts, batch: int) -> Policy:
    """Return a policy that gives every unit the winner of the A/B test in batch 0."""
    fit = _fit_beta_posteriors(experiment, counts.filter_rows(counts.batch == 0))
    return Policy(experiment, fit, batch=batch, salt="", finished=True)


def build_uniform_policy(
    experiment: Experiment, counts: Counts | None = None, batch: int = 0
) -> Policy:
    """Return a policy that randomizes every unit, regardless of `counts` and `batch`."""
    return Policy(experiment, Segmentation.create_uniform_prior(experiment), batch=0, salt="")


def _fit_beta_posteriors(experiment: Experiment, counts: Counts) -> Segmentation:
    successes = counts.sum_by_offer(counts.conversions, len(experiment.offers))
    failures = counts.sum_by_offer(counts.units, len(experiment.offers)) - successes
    arms = tuple(map(Arm, (1 + successes).tolist(), (1 + failures).tolist(), strict=True))
    if amounts := OfferAmounts.from_counts(experiment, cap_amounts(experiment, counts)):
        arms = tuple(amounts.add_to_arm(arm, offer) for offer, arm in enumerate(arms))
    return replace(Segmentation.create_uniform_prior(experiment), arms=arms)


POLICY_FACTORIES: dict[str, PolicyFactory] = {
    **{name: partial(_build_model_policy, name) for name in get_args(ModelName)},
    "thompson": build_thompson_policy,
    "rollout": build_rollout_policy,
    "uniform": build_uniform_policy,
}


@dataclass(frozen=True)
class CampaignResult:
    """Expected profits per unit, by batch. Only the policies are random."""

    profits: FloatArray
    money: FloatArray  # with `info_value` at 1
    last_policy: Policy


class _BatchOutcome(NamedTuple):
    units: IntArray
    conversions: IntArray
    amount_counts: Counts | None  # None if the market has no amounts
    expected_profit: float
    expected_money: float


def simulate_campaign(
    market: Market, create_policy: PolicyFactory, rng: np.random.Generator
) -> CampaignResult:
    """Run batch 0 uniformly, and each later batch with the policy from `create_policy`.

    Counts are drawn instead of individual units, so the run time is independent of batch size.
    """
    experiment = market.experiment

    def run_batch(policy: Policy, batch: int, size: int) -> _BatchOutcome:
        probabilities = _compute_cell_probabilities(market, policy)
        # The appended category takes the remainder, which is no offer.
        cell_counts = rng.multinomial(size, np.append(probabilities * (1 - 1e-12), 0))
        units = cell_counts[:-1].reshape(probabilities.shape)
        conversions = rng.binomial(units, market.get_batch_rates(batch))
        amount_counts = None
        if market.amounts is not None:
            amount_counts = sample_amount_counts(market, units, conversions, batch, rng)
        profit = (probabilities * market.compute_profit_table(batch)).sum()
        money = (probabilities * market.compute_profit_table(batch, ignore_info_value=True)).sum()
        return _BatchOutcome(units, conversions, amount_counts, profit, money)

    def refit_policy(_: Policy, outcomes: list[_BatchOutcome]) -> Policy:
        return create_policy(experiment, _build_counts(market, outcomes), len(outcomes))

    sizes = experiment.batches.list_batch_sizes()
    policy, outcomes = run_campaign(
        sizes,
        build_uniform_policy(experiment),
        run_batch,
        refit_policy,
        max_refit_count=len(sizes) - 1,
    )
    return CampaignResult(
        profits=np.array([outcome.expected_profit for outcome in outcomes]),
        money=np.array([outcome.expected_money for outcome in outcomes]),
        last_policy=policy,
    )


def _compute_cell_probabilities(market: Market, policy: Policy) -> FloatArray:
    """Return the joint probability of (randomized, context, offer), with an axis for each."""
    experiment = market.experiment
    segments = assign_segments(policy.fit.tree, experiment.covariates, market.encoded_contexts)
    exploit = (1 - policy.gamma) * np.array(policy.exploit_probabilities)[segments, :-1]
    explore = np.broadcast_to(policy.explore_probabilities[:-1], exploit.shape)
    return np.asarray(np.stack([exploit, explore]) * market.shares[:, None])


def _build_counts(market: Market, outcomes: Sequence[_BatchOutcome]) -> Counts:
    if amount_counts := [outcome.amount_counts for outcome in outcomes if outcome.amount_counts]:
        return Counts.concatenate(amount_counts)
    units = np.array([outcome.units for outcome in outcomes], float)
    conversions = np.array([outcome.conversions for outcome in outcomes], float)
    non_empty_cells = np.nonzero(units)
    batch, randomized, context_indices, offer = non_empty_cells
    history = Observations(
        covariates=market.encoded_contexts[context_indices],
        offer=offer,
        batch=batch,
        randomized=randomized == 1,
        probability=None,
        units=units[non_empty_cells],
        conversions=conversions[non_empty_cells],
        spend=None,
        value=None,
    )
    return history.counts(market.experiment)


class MeanWithInterval(BaseModel):
    """A mean over runs, with its 95% confidence interval."""

    mean: float
    low: float
    high: float

    @classmethod
    def from_samples(cls, samples: FloatArray) -> Self:
        """Compute Student's t interval from at least two independent `samples`."""
        mean = samples.mean()
        margin = stdtrit(len(samples) - 1, 0.975) * samples.std(ddof=1) / len(samples) ** 0.5
        return cls(mean=mean, low=mean - margin, high=mean + margin)


class MethodResult(BaseModel):
    name: str
    profit_per_unit: MeanWithInterval  # the objective, which includes any `info_value`
    money_per_unit: MeanWithInterval  # the profit with `info_value` at 1
    regret: MeanWithInterval | None  # as a fraction of the regret of uniform allocation
    reason: str | None  # why `regret` is None
    segments: float  # the mean number of segments in the last batch
    batches: list[MeanWithInterval]  # profit per unit, by batch


class MethodComparison(BaseModel):
    market: str
    runs: int
    units: int  # per run
    best_profit_per_unit: float  # of an oracle that knows every rate
    best_money_per_unit: float  # of the same oracle
    baseline: str  # the control offer, or else no offer
    baseline_money_per_unit: float  # of giving `baseline` to every unit
    best_batches: list[float]  # the oracle's profit per unit, by batch
    methods: list[MethodResult]


def compare_methods(
    market: Market,
    method_names: Sequence[str],
    run_count: int,
    seed: int,
    after_each_run: Callable[[], object] = lambda: None,
) -> MethodComparison:
    """Measure the profit and regret of each method in `market`.

    Args:
        market: The environment, with a finite batch schedule.
        method_names: Keys of `POLICY_FACTORIES`.
        run_count: The number of campaigns per method.
        seed: Seeds each run, together with its index, so that all methods share its batch 0.
        after_each_run: Called after each campaign.
    """
    for name in method_names:
        if name not in POLICY_FACTORIES:
            raise BadInput(
                f"there is no method {name!r}; {suggest_closest_name(name, POLICY_FACTORIES)}"
            )
    experiment = market.experiment
    sizes = np.array(experiment.batches.list_batch_sizes())
    batch_weights = sizes / sizes.sum()
    profit_tables = _tabulate_action_profits(market, ignore_info_value=False)
    money_tables = _tabulate_action_profits(market, ignore_info_value=True)
    best_actions = profit_tables.argmax(axis=2, keepdims=True)
    oracle_profits, oracle_money = (
        np.take_along_axis(tables, best_actions, axis=2)[:, :, 0] @ market.shares
        for tables in (profit_tables, money_tables)
    )
    baseline_index = experiment.fallback_offer_index
    baseline_money = money_tables[:, :, baseline_index] @ market.shares
    # Any remainder of `exploration_shares` gets no offer, which earns 0.
    offer_profits = profit_tables[:, :, : len(experiment.offers)]
    uniform_profits = offer_profits @ experiment.exploration_shares @ market.shares
    uniform_regret = (oracle_profits - uniform_profits) @ batch_weights
    is_regret_defined = uniform_regret > 1e-9 * np.abs(profit_tables).max()

    def evaluate_method(name: str) -> MethodResult:
        campaigns = []
        for run in range(run_count):
            rng = np.random.default_rng([seed, run])
            campaigns.append(simulate_campaign(market, POLICY_FACTORIES[name], rng))
            after_each_run()
        profits = np.array([campaign.profits for campaign in campaigns])
        money = np.array([campaign.money for campaign in campaigns])
        regret = None
        if is_regret_defined:
            relative_regrets = (oracle_profits - profits) @ batch_weights / uniform_regret
            regret = MeanWithInterval.from_samples(relative_regrets)
        return MethodResult(
            name=name,
            profit_per_unit=MeanWithInterval.from_samples(profits @ batch_weights),
            money_per_unit=MeanWithInterval.from_samples(money @ batch_weights),
            regret=regret,
            reason=None if regret else "all offers earn alike, so there is nothing to learn",
            segments=np.mean([len(campaign.last_policy.fit.segments) for campaign in campaigns]),
            batches=list(map(MeanWithInterval.from_samples, profits.T)),
        )

    return MethodComparison(
        market=experiment.name,
        runs=run_count,
        units=sizes.sum(),
        best_profit_per_unit=oracle_profits @ batch_weights,
        best_money_per_unit=oracle_money @ batch_weights,
        baseline=[*experiment.offer_names, "no offer"][baseline_index],
        baseline_money_per_unit=baseline_money @ batch_weights,
        best_batches=oracle_profits.tolist(),
        methods=list(map(evaluate_method, method_names)),
    )


def _tabulate_action_profits(market: Market, *, ignore_info_value: bool) -> FloatArray:
    """Return the profit by (batch, context, offer). Without a control, no offer is appended."""
    tables = [
        market.compute_profit_table(batch, ignore_info_value=ignore_info_value)
        for batch in range(len(market.experiment.batches.list_batch_sizes()))
    ]
    return np.pad(tables, ((0, 0), (0, 0), (0, int(market.experiment.control_index is None))))


class MethodComparisons(BaseModel):
    markets: list[MethodComparison]


def simulate_methods(
    markets: Sequence[Market],
    method_names: Sequence[str],
    run_count: int | None,
    seed: int,
    on_progress: ProgressCallback,
) -> MethodComparisons:
    """Compare methods in each of `markets`.

    Args:
        markets: The environments, each with a finite batch schedule.
        method_names: The methods to compare. Empty selects all that apply to each market.
        run_count: The number of campaigns per method. None uses the default.
        seed: Seeds each run, together with its index.
        on_progress: Called at the start and after each campaign.
    """
    run_count = run_count or _DEFAULT_RUN_COUNT
    names_by_market = [
        list(dict.fromkeys(method_names)) or _list_applicable_methods(market.experiment)
        for market in markets
    ]
    count_run = start_run_counter(on_progress, run_count * sum(map(len, names_by_market)))
    return MethodComparisons(
        markets=[
            compare_methods(market, names, run_count, seed, count_run)
            for market, names in zip(markets, names_by_market, strict=True)
        ]
    )


def _list_applicable_methods(experiment: Experiment) -> list[str]:
    try:
        experiment.with_model("cart")
    except BadInput:
        return [name for name in POLICY_FACTORIES if name != "cart"]
    return list(POLICY_FACTORIES)
