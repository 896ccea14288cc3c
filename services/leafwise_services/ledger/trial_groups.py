"""The grouped trials of a report or a fit: those of the log, followed by the imported ones."""

import polars as pl

from leafwise.core.fields import normalize_name
from leafwise.experiment import Experiment
from leafwise.models import get_model
from leafwise_services.ledger import (
    aggregates,
    no_offer_queries,
    open_windows,
    queries,
)
from leafwise_services.ledger.aggregates import TrialAggregates
from leafwise_services.ledger.group_queries import MATURITY_KEYS, OMITTED_KEYS, select_groups
from leafwise_services.ledger.outcome_queries import ORDERS, select_outcomes
from leafwise_services.ledger.trial_tables import TrialTables

_MAX_INTERRUPTED_SHARE = 0.02


def query_report_groups(
    tables: TrialTables, as_of: float, goal: str, imported: pl.DataFrame | None
) -> TrialAggregates:
    """Return all trials and observations, with the outcomes for `goal`, and `imported`."""
    experiment = tables.experiment
    tables.create_credits(experiment.normalized_goals)
    outcomes = select_outcomes(has_repeats=tables.has_repeats, has_observations=True)
    live = tables.query_frame(
        select_groups(experiment, outcomes, MATURITY_KEYS),
        as_of=as_of,
        goal=normalize_name(goal),
        folds=_get_fold_count(experiment, 2),
        downsampling_factor=1,
    )
    return TrialAggregates(experiment, _append_imports(live, imported))


def query_training_groups(
    tables: TrialTables, as_of: float, imported: pl.DataFrame | None, *, is_last_fit: bool
) -> TrialAggregates:
    """Return the trials and `imported`, grouped and downsampled as far as the model allows."""
    experiment = tables.experiment
    tables.create_credits([normalize_name(experiment.goal)])
    visibility, keys = open_windows.Visibility(ORDERS, {"as_of": as_of}), MATURITY_KEYS
    usable_before = as_of - experiment.window_seconds
    if experiment.learns_from_open_windows:
        visibility = open_windows.estimate_visibility(tables, as_of)
        keys = visibility.build_keys(has_pending=not is_last_fit)
        usable_before = usable_before if is_last_fit else as_of
    if _has_interrupted_trials(tables):
        keys = keys | {"probability": "if(is_sticky, probability, NULL)"}
    downsampling_factor = 1
    if imported is None:
        downsampling_factor = _choose_downsampling_factor(tables, usable_before)
    outcomes = select_outcomes(
        has_repeats=tables.has_repeats, has_observations=False, orders=visibility.orders
    )
    live = tables.query_frame(
        select_groups(experiment, outcomes, keys),
        **visibility.parameters,
        folds=_get_fold_count(experiment, 1),
        downsampling_factor=downsampling_factor,
    )
    groups = _append_imports(live, imported).filter("is_trial")
    return TrialAggregates(experiment, groups, downsampling_factor)


def query_age_groups(
    tables: TrialTables, as_of: float, imported: pl.DataFrame | None
) -> TrialAggregates:
    """Return the trials of a fit at `as_of`, without covariates and later arrivals."""
    experiment = tables.experiment
    tables.create_credits([normalize_name(experiment.goal)])
    visibility = open_windows.estimate_visibility(tables, as_of)
    outcomes = select_outcomes(
        has_repeats=tables.has_repeats,
        has_observations=False,
        orders=f"FROM ({visibility.orders}) WHERE arrived_at <= $as_of",
    )
    live = tables.query_frame(
        select_groups(experiment, outcomes, visibility.build_keys() | OMITTED_KEYS),
        **visibility.parameters,
        downsampling_factor=1,
    )
    if imported is not None:
        imported = imported.filter("is_trial", pl.col("time") <= as_of).drop("context")
    return TrialAggregates(experiment, _append_imports(live, imported))


def _append_imports(live: pl.DataFrame, imported: pl.DataFrame | None) -> pl.DataFrame:
    """Return the rows of both, with the columns of `live`. Imports have no age and no delay."""
    if imported is None:
        return live
    return pl.concat([live, imported], how="diagonal_relaxed").select(live.columns)


def _has_interrupted_trials(tables: TrialTables) -> bool:
    """Return whether later assignments often cut short the no-offer trials of one batch.

    Those then understate the rate, so they lose their probability, and a fit omits them. Omitting
    only the interrupted ones would select the units that do not return.
    """
    if not (tables.has_no_offer_trials and tables.experiment.can_measure_no_offer):
        return False
    [(share,)] = tables.query_rows(no_offer_queries.INTERRUPTED_SHARE)
    return bool(share > _MAX_INTERRUPTED_SHARE)


def _choose_downsampling_factor(tables: TrialTables, usable_before: float) -> int:
    """Return the factor for a fit of the units that were assigned by `usable_before`."""
    [(row_count,)] = tables.query_rows(queries.DECISION_ROW_COUNT)
    if not aggregates.can_downsample(tables.experiment, row_count):
        return 1
    pilot_sample = tables.query_frame(
        queries.PILOT_SAMPLE,
        usable_before=usable_before,
        interval=aggregates.PILOT_SAMPLING_INTERVAL,
    )
    return aggregates.choose_downsampling_factor(pilot_sample.to_numpy())


def _get_fold_count(experiment: Experiment, default: int) -> int:
    """Return the model's fold count, or `default`. A report needs two, for cross-fitting."""
    return get_model(experiment).get_fold_count(experiment) or default
