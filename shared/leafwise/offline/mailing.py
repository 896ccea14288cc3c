"""Assignment of an offer to each row of a customer list."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
from pydantic import BaseModel

from leafwise.core.arrays import FloatArray, IntArray
from leafwise.data.counts import Counts
from leafwise.experiment import Experiment
from leafwise.experiment.spec import NO_OFFER_NAME
from leafwise.files.aggregation import FileAggregate
from leafwise.files.column_roles import ASSIGNMENT_COLUMNS
from leafwise.files.customer_list import CustomerList
from leafwise.offline.workflows import compute_remaining_budget, fit_next_policy
from leafwise.planning.list_assignment import assign_list
from leafwise.policy import Policy
from leafwise.policy.frames import draw_uniforms_by_id
from leafwise.policy.sampling import derive_hash_key
from leafwise.segmentation.rewards import compute_incremental_profits
from leafwise.segmentation.segments import assign_segments
from leafwise.tabular.diagnostics import format_count

_MIN_MISSED_CONVERSIONS = 10  # expected at the offers' rate, for none to establish a baseline of 0


class MailingResult(BaseModel):
    """The summary of an assigned list. `rows`, `offers`, `no_offer` and `randomized` count rows."""

    batch: int
    rows: int
    offers: dict[str, int]
    no_offer: int
    randomized: int
    cost: float
    expected_profit: float | None  # money after `cost`, over `baseline`; without one, over 0
    baseline: str | None  # the name of the control offer, or of no offer; None if not measured
    reason: str | None  # why `baseline` is None
    notes: list[str]

    def describe_profit(self) -> str:
        """Return sentences on the cost, the expected profit and what that is compared with."""
        cost = f"It costs {self.cost:,.2f}"
        if self.expected_profit is None:
            return f"{cost}. What it adds is not measured: {self.reason}."
        profit = f"{cost}, and after that cost, by the model, it earns {self.expected_profit:,.2f}"
        if self.baseline is None:
            return (
                f"{profit} against no offer only if nobody converts unprompted. That baseline is "
                f"not measured: {self.reason}."
            )
        name = "no offer" if self.baseline == NO_OFFER_NAME else repr(self.baseline)
        return f"{profit} against giving everyone {name}."


class Baseline(NamedTuple):
    """What the history shows of the profit without a mailing. `name` is None if not measured."""

    name: str | None
    reason: str | None = None
    is_zero: bool = False  # nothing contradicts a baseline of 0, so the total profit is stated


def assign_next_batch(
    experiment: Experiment,
    history: Sequence[FileAggregate],
    customers: CustomerList,
    budget: float | None,
    output_path: Path,
    seed: int = 0,
    salt: str | None = None,
) -> MailingResult:
    """Fit a policy on `history`, and write `customers` with their offers to `output_path`.

    Args:
        experiment: The spec.
        history: The results of earlier batches. Empty assigns batch 0.
        customers: The list to assign.
        budget: The maximum spend on this batch. The remainder of the spec's total budget after
            `history` is also a limit.
        output_path: The file to write.
        seed: Selects the random draws, together with the experiment's name.
        salt: Selects them in place of both, as in `fit`.
    """
    budget = compute_remaining_budget(experiment, history, budget)
    policy, notes = fit_next_policy(experiment, history, seed, salt)
    trials = Counts.concatenate([file.all_trials for file in history]) if history else None
    result = assign_offers(policy, customers, budget, output_path, trials)
    result.notes[:0] = notes
    return result


def assign_offers(
    policy: Policy,
    customers: CustomerList,
    budget: float | None,
    output_path: Path,
    trials: Counts | None = None,
) -> MailingResult:
    """Write `customers` to `output_path`, with the offers that `policy` assigns within `budget`.

    If `budget` is None, each assignment equals that of `Policy.decide`. `trials` are those that
    `policy` was fitted on.
    """
    experiment = policy.experiment
    offer_names = experiment.offer_names
    segments = assign_segments(policy.fit.tree, experiment.covariates, customers.covariates)
    offer_draws = _draw_uniforms(policy, customers, "offer")
    if budget is None:
        budget_draws = np.zeros_like(offer_draws)
    else:
        budget_draws = _draw_uniforms(policy, customers, "budget")
    assignments = assign_list(policy, segments, offer_draws, budget_draws, budget)

    baseline = _find_baseline(policy, trials)
    has_estimates = baseline.name is not None or baseline.is_zero
    profits = _compute_row_profits(policy, segments, assignments.offer)
    rounded_profits = profits.round(6) if has_estimates else np.full_like(profits, np.nan)
    columns = (
        pl.Series([*offer_names, None], dtype=pl.String).gather(assignments.offer),
        pl.Series(assignments.probability).round_sig_figs(9),
        pl.Series(assignments.randomized),
        pl.repeat(policy.batch, len(segments), eager=True),
        pl.Series(rounded_profits, nan_to_null=True),
    )
    customers.write_with_columns(dict(zip(ASSIGNMENT_COLUMNS, columns, strict=True)), output_path)

    notes: list[str] = list(customers.notes)
    if policy.finished:
        notes.append("The experiment has ended, so everyone gets what looks best.")
    if policy.fit.caveat:
        notes.append(policy.fit.caveat)
    row_counts = np.bincount(assignments.offer, minlength=len(offer_names) + 1).tolist()
    return MailingResult(
        batch=policy.batch,
        rows=len(segments),
        offers=dict(zip(offer_names, row_counts[:-1], strict=True)),
        no_offer=row_counts[experiment.no_offer_index],
        randomized=assignments.randomized.sum(),
        cost=assignments.cost.sum().round(6),
        expected_profit=profits.sum() if has_estimates else None,
        baseline=baseline.name,
        reason=baseline.reason,
        notes=notes,
    )


def _find_baseline(policy: Policy, trials: Counts | None) -> Baseline:
    experiment, fit = policy.experiment, policy.fit
    if all(arm.rate is None for arm in fit.arms):
        has_pending = trials is not None and trials.has_pending
        return Baseline(
            None, "no window has closed yet" if has_pending else "there is no history yet"
        )
    if (control := experiment.control_index) is not None:
        name = experiment.offers[control].name
        if all(fit.arms[segment.arms[control]].rate is None for segment in fit.segments):
            return Baseline(None, f"the history has no outcome of the control offer {name!r}")
        return Baseline(name)

    reason = "too few units got no offer at random, with a logged probability"
    if trials is None:
        return Baseline(None, reason, is_zero=True)
    has_no_offer = trials.offer == experiment.no_offer_index
    is_random = has_no_offer & (trials.probability < 1)
    if unprompted_count := trials.conversions @ has_no_offer:
        if is_random.any() and all(segment.no_offer_arm is not None for segment in fit.segments):
            return Baseline(NO_OFFER_NAME)
        if not experiment.has_no_offer_arm:
            reason = "the spec does not measure no offer; add an offer with `control: true`"
        conversions = format_count(unprompted_count, "conversion")
        return Baseline(None, f"the history has {conversions} without an offer, but {reason}")
    rate = trials.conversions.sum() / (trials.units @ ~has_no_offer)
    mature = trials.select_mature()
    is_random = (mature.offer == experiment.no_offer_index) & (mature.probability < 1)
    if rate * (mature.units @ is_random) >= _MIN_MISSED_CONVERSIONS:
        return Baseline(NO_OFFER_NAME)
    return Baseline(None, reason, is_zero=True)


def _compute_row_profits(policy: Policy, segments: IntArray, offers: IntArray) -> FloatArray:
    """Return each row's expected gain over the baseline, which is 0 for an arm without data."""
    fit = policy.fit
    profits = compute_incremental_profits(policy.experiment, fit)
    has_data = [
        [fit.arms[arm].rate is not None for arm in segment.arms] for segment in fit.segments
    ]
    profits[:, :-1] = np.where(has_data, profits[:, :-1], 0.0)
    return profits[segments, offers]


def _draw_uniforms(policy: Policy, customers: CustomerList, purpose: str) -> FloatArray:
    """Return a uniform draw per row: a hash of its id, or a seeded draw if it has no id."""
    key = derive_hash_key(policy.salt, policy.batch, purpose)
    fallback_draws = np.random.default_rng(key).random(len(customers.covariates))
    return draw_uniforms_by_id(key, customers.unit_ids, fallback_draws)
