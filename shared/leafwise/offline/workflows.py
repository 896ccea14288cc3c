"""`fit`, `plan`, `analyze` and `evaluate`: the use cases that run on data without a server.

Each takes a data frame, and delegates to a function over aggregated files that the CLI also calls.
"""

from __future__ import annotations  # so that `inspect.signature` needs no lazy import

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from leafwise.core.errors import BadInput, format_parameter
from leafwise.data.auto_settings import resolve_auto_settings
from leafwise.data.counts import Counts
from leafwise.experiment import Experiment
from leafwise.files.aggregation import FileAggregate
from leafwise.files.audience_tables import load_population
from leafwise.files.trial_times import AsOf
from leafwise.models import fit_model
from leafwise.offline.guardrails import enforce_guardrails
from leafwise.planning.plan import Plan, build_plan
from leafwise.policy import Policy
from leafwise.policy.stopping import get_finish_reason, infer_final
from leafwise.reporting.dataset import AnalysisDataset
from leafwise.reporting.totals import ExperimentTotals
from leafwise.tabular.frames import Frame

if TYPE_CHECKING:
    from leafwise.reporting.off_policy import OffPolicyEvaluation
    from leafwise.reporting.schemas import Report
    from leafwise.reporting.target_policy import TargetPolicy


def fit(
    experiment: Experiment,
    frame: Frame,
    *,
    seed: int = 0,
    salt: str | None = None,
    as_of: AsOf = None,
) -> Policy:
    """Fit the spec's model to past results, and return the policy for the next batch.

    Args:
        experiment: The spec.
        frame: A polars or pandas frame of past results. It has an `offer` column and a column per
            covariate, with either a row per unit (`converted`) or a row per group (`impressions`
            and `conversions`). `experiment.columns` maps these to other headers, and
            `docs/files.md` lists the optional columns.
        seed: Selects the policy's random draws. With the same experiment name, `seed`, batch, unit
            id and context, the policy makes the same decision.
        salt: Selects the draws in place of the experiment's name and `seed`, so that a renamed
            experiment can keep them. The default is `f"{experiment.name}/{seed}"`.
        as_of: The time up to which `frame` is complete: a datetime, a date or text, in UTC unless
            it has a zone. It needs a `decided_at` column. With `converted_at` too, the model learns
            from rows whose window is still open, and the default is the current time.

    Returns:
        The policy for the batch after the last one in `frame`. If `frame` has no rows, the policy
        for batch 0, which randomizes every unit. Its `experiment` has the settings that the data
        decided, and the offers that a guardrail suspended.

    Raises:
        BadInput: `frame` lacks a required column, such as a guardrail's, or has an invalid value.

    >>> experiment = Experiment.from_dict({"name": "ad", "goal": "click", "offers": ["a", "b"]})
    >>> frame = pl.DataFrame({"offer": ["a", "b"], "impressions": 1000, "conversions": [20, 80]})
    >>> policy = fit(experiment, frame)
    >>> policy.batch
    1
    >>> policy.decide({}, unit_id="u1", exclude=["a"]).offer
    'b'
    """
    files = [FileAggregate.from_frame(experiment, frame, as_of)]
    policy, _ = fit_next_policy(experiment, files, seed, salt)
    return policy


def plan(
    experiment: Experiment,
    frame: Frame | None = None,
    *,
    size: int,
    population: int | Frame | Path | None = None,
    min_units: int | None = None,
    as_of: AsOf = None,
) -> Plan:
    """Plan the next batch as ad sets: how many units to buy of each audience and offer.

    Use this instead of `fit` where an ad platform delivers to audiences, so that offers cannot be
    assigned per request. See `docs/buying-ads.md`.

    Args:
        experiment: The spec.
        frame: Past results, as for `fit`. None, or no rows, plans batch 0.
        size: The number of units in the batch.
        population: The reachable audience: its total size, or a frame or file with the size of
            each audience in a `people` column. None is unlimited.
        min_units: The minimum size of an ad set. The default depends on `size`.
        as_of: The time up to which `frame` is complete, as for `fit`.

    Returns:
        A row per ad set, with its audience, offer, unit count and budget; and notes on the inputs.

    Raises:
        BadInput: An input is invalid, `size` exceeds `population`, or the plan costs more than
            remains of the spec's total budget.
    """
    files = [] if frame is None else [FileAggregate.from_frame(experiment, frame, as_of)]
    return plan_next_batch(experiment, files, size, population, min_units)


def analyze(
    experiment: Experiment,
    frame: Frame,
    *,
    randomized: bool = False,
    final: bool | None = None,
    as_of: AsOf = None,
) -> Report:
    """Build the statistical report on an experiment's results. See `docs/analysis.md`.

    Args:
        experiment: The spec.
        frame: The results, as for `fit`.
        randomized: Asserts that offers were assigned at random, for a `frame` without a
            `randomized` column. Such a column takes precedence.
        final: Whether the experiment has ended as planned, regardless of its results. True
            allows fixed-horizon tests, which are more powerful than the anytime-valid tests of an
            interim analysis. None infers it from `experiment.batches`.
        as_of: The time up to which `frame` is complete, as for `fit`. Tests use mature rows only.

    Returns:
        The report, as a pydantic model. Its `summary` states the findings in sentences.

    Raises:
        BadInput: `frame` lacks a required column or has an invalid value.
    """
    files = [FileAggregate.from_frame(experiment, frame, as_of)]
    report, _ = analyze_files(experiment, files, randomized, final)
    return report


def evaluate(
    experiment: Experiment,
    frame: Frame,
    rule: TargetPolicy,
    *,
    randomized: bool = False,
    as_of: AsOf = None,
) -> OffPolicyEvaluation:
    """Estimate the profit per unit that `rule` would have earned: off-policy evaluation.

    Args:
        experiment: The spec.
        frame: The logged results, as for `fit`. They must not be the data that `rule` was fitted
            on, since that biases the estimate upwards.
        rule: The target policy: an offer's name, a dict of probabilities by offer name, a
            `Policy`, or a function from a context to a name, probabilities or None (no offer).
        randomized: Asserts that offers were assigned at random, as for `analyze`.
        as_of: The time up to which `frame` is complete, as for `fit`. Only mature rows are used.

    Returns:
        The off-policy estimates, such as `doubly_robust`. `docs/analysis.md` defines each.

    Raises:
        BadInput: `frame` is invalid, `rule` names an unknown offer, or `rule` is a `Policy` with
            different offers or covariates.
    """
    files = [FileAggregate.from_frame(experiment, frame, as_of)]
    return evaluate_files(experiment, files, rule, randomized)


def fit_next_policy(
    experiment: Experiment, files: Sequence[FileAggregate], seed: int = 0, salt: str | None = None
) -> tuple[Policy, list[str]]:
    """Return the policy for the batch after the last one in `files`, and notes. See `fit`."""
    experiment, guardrail_notes = enforce_guardrails(_resolve_settings(experiment, files), files)
    counts = _select_training_counts(experiment, files)
    fit_counts = partial(fit_model, experiment)
    segmentation = fit_counts(counts)
    # A batch may have observations or pending trials, but no mature trial yet.
    batches = {batch for file in files for batch in np.unique(file.all_counts.batch).tolist()}
    finish_reason = get_finish_reason(
        experiment, segmentation, counts, len(batches), fit_counts=fit_counts
    )
    policy = Policy(
        experiment,
        segmentation,
        batch=max(batches, default=-1) + 1,
        salt=f"{experiment.name}/{seed}" if salt is None else salt,
        finished=finish_reason is not None,
    )
    return policy, [*(str(note) for file in files for note in file.notes), *guardrail_notes]


def compute_remaining_budget(
    experiment: Experiment, files: Sequence[FileAggregate], max_spend: float | None
) -> float | None:
    """Return the spec's total budget minus the spend in `files`, capped at `max_spend`.

    None, as `max_spend` or as the result, means unlimited.
    """
    if experiment.budget is None or experiment.budget.total is None:
        return max_spend
    past_spend = sum(float(file.all_trials.spend.sum()) for file in files)
    remaining = max(experiment.budget.total - past_spend, 0)
    return remaining if max_spend is None else min(remaining, max_spend)


def plan_next_batch(
    experiment: Experiment,
    files: Sequence[FileAggregate],
    size: int,
    population: int | Frame | Path | None,
    min_units: int | None,
) -> Plan:
    """Plan the batch after the last one in `files`. The other arguments are those of `plan`."""
    audiences = None if population is None else load_population(experiment, population)
    policy, input_notes = fit_next_policy(experiment, files)
    batch_plan = build_plan(policy, size, audiences, min_units)
    if audiences:
        input_notes.extend(map(str, audiences.notes))
    batch_plan.notes[:0] = input_notes

    remaining = compute_remaining_budget(experiment, files, None)
    cost = sum(row.budget or 0 for row in batch_plan.rows)
    if remaining is not None and cost > remaining:
        raise BadInput(
            f"size: {size:,} units would cost {cost:,.2f}, and {remaining:,.2f} of the `budget` is "
            f"left; plan about {int(size * remaining / cost):,}, or raise the budget"
        )
    return batch_plan


def evaluate_files(
    experiment: Experiment, files: Sequence[FileAggregate], rule: TargetPolicy, randomized: bool
) -> OffPolicyEvaluation:
    """Estimate the value of `rule` from `files`. The other arguments are those of `evaluate`."""
    from leafwise.reporting.off_policy import evaluate_rule
    from leafwise.reporting.target_policy import build_probability_function

    files = [file.infer_randomized_column(randomized) for file in files]
    experiment = _resolve_settings(experiment, files)
    dataset = _create_dataset(experiment, files)
    return evaluate_rule(dataset, build_probability_function(experiment, rule))


def analyze_files(
    experiment: Experiment, files: Sequence[FileAggregate], randomized: bool, final: bool | None
) -> tuple[Report, Policy]:
    """Return the report on `files` and the next policy. See `analyze` for the other arguments."""
    from leafwise.reporting.builder import build_report
    from leafwise.reporting.offers import summarize_delays

    files = [file.infer_randomized_column(randomized) for file in files]
    policy, notes = fit_next_policy(experiment, files)
    experiment = policy.experiment
    dataset = _create_dataset(experiment, files)
    all_counts = _concatenate_counts(experiment, [file.all_counts for file in files])
    totals = ExperimentTotals.from_counts(experiment, all_counts)
    if all_counts.age is not None:
        is_pending = (all_counts.age < 1) & (all_counts.offer != experiment.no_offer_index)
        pending_count = min(round(all_counts.units @ is_pending), totals.unit_count)
        totals = replace(totals, pending_count=pending_count)
    secondary = {}
    for goal in experiment.secondary_goals:
        if all(goal in file.secondary for file in files):
            secondary[goal] = Counts.concatenate([file.secondary[goal] for file in files])
        else:
            notes.append(f"Left out the goal {goal!r}: each file needs a column of that name.")
    if final is None and all_counts.has_pending:
        final = False
    elif final is None:
        final = infer_final(experiment, dataset.raw_counts.select_trials())
        if not final:
            notes.append(
                "By the spec's `batches`, the experiment has yet to end. If it has ended, whatever "
                f"its results, pass `{format_parameter('final', True)}` for the sharper tests."
            )
    delays = summarize_delays(experiment, _select_training_counts(experiment, files))
    report = build_report(
        dataset, policy, totals, secondary, final=bool(final), delays=delays, notes=notes
    )
    return report, policy


def _resolve_settings(experiment: Experiment, files: Sequence[FileAggregate]) -> Experiment:
    trials = _concatenate_counts(experiment, [file.all_trials for file in files])
    return resolve_auto_settings(experiment, trials)


def _select_training_counts(experiment: Experiment, files: Sequence[FileAggregate]) -> Counts:
    """Return the mature trials, and the pending ones if the spec and their times allow that."""
    parts = []
    for file in files:
        timed = file.timed_trials if experiment.learns_from_open_windows else None
        parts.append(file.trials if timed is None or timed.delay is None else timed)
    counts = _concatenate_counts(experiment, parts)
    if counts.age is None or counts.has_known_delays:
        return counts
    return _concatenate_counts(experiment, [file.trials for file in files])


def _create_dataset(experiment: Experiment, files: Sequence[FileAggregate]) -> AnalysisDataset:
    counts = _concatenate_counts(experiment, [file.counts for file in files])
    return AnalysisDataset(experiment, counts)


def _concatenate_counts(experiment: Experiment, parts: Sequence[Counts]) -> Counts:
    if not parts:
        return FileAggregate.from_frame(experiment, pl.DataFrame()).counts
    return Counts.concatenate(parts)
