"""Enforcement of the spec's guardrails on the secondary goals of files."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from leafwise.core.errors import BadInput
from leafwise.core.fields import normalize_name
from leafwise.data.counts import Counts
from leafwise.experiment import Experiment
from leafwise.files.aggregation import FileAggregate
from leafwise.policy.guardrails import evaluate_guardrails, suspend_violating_offers


def enforce_guardrails(
    experiment: Experiment, files: Sequence[FileAggregate]
) -> tuple[Experiment, list[str]]:
    """Return `experiment` with the offers that violate a guardrail suspended, and notes.

    Raises:
        BadInput: One of `files` has rows, but no column for a guardrail's goal.
    """
    files = [file for file in files if len(file.all_counts.units)]
    if not (experiment.guardrails and files):
        return experiment, []
    files = [file.infer_randomized_column(False) for file in files]
    goal_keys = {normalize_name(guardrail.goal) for guardrail in experiment.guardrails}
    counts_by_goal = {
        goal: Counts.concatenate([_get_goal_counts(file, goal) for file in files])
        for goal in experiment.secondary_goals
        if normalize_name(goal) in goal_keys
    }
    results = evaluate_guardrails(experiment, counts_by_goal)
    experiment = suspend_violating_offers(experiment, results)
    notes = [
        f"Suspended {offer.name!r}: {violation.describe()}."
        for offer in experiment.offers
        if offer.suspended
        for violation in offer.violations
    ]
    notes += [
        f"The guardrail on {result.goal!r} has no result for {result.offer!r}: {result.reason}."
        for result in results
        if result.reason and experiment.offers[experiment.get_offer_index(result.offer)].is_active
    ]
    if not all(map(_has_assignment_log, files)):
        notes.append(
            "Without a column `randomized` or `probability`, guardrails take batch 0 as randomized."
        )
    return experiment, notes


def _get_goal_counts(file: FileAggregate, goal: str) -> Counts:
    if goal not in file.secondary:
        raise BadInput(
            f"{file.name}: there is no column {goal!r}, which the spec's `guardrails` need; add "
            f"it, or give its header in the spec, as `columns: {{{goal}: HEADER}}`"
        )
    counts = file.secondary[goal]
    if _has_assignment_log(file):
        return counts
    # A policy randomizes all of batch 0, and a guardrail must not pass for lack of a column.
    return replace(counts, randomized=counts.randomized | (counts.batch == 0))


def _has_assignment_log(file: FileAggregate) -> bool:
    return file.has_randomized_column or not np.isnan(file.all_counts.probability).all()
