"""The input of an analysis: the counts, and out-of-sample fits to evaluate them with."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from leafwise.core.arrays import FloatArray, IntArray
from leafwise.data.amounts import cap_amounts, impute_amounts
from leafwise.data.counts import Counts
from leafwise.data.moments import Moments
from leafwise.experiment import Experiment
from leafwise.models import fit_model
from leafwise.policy.share_constraints import compute_initial_shares
from leafwise.reporting.baseline_support import find_baseline_support
from leafwise.reporting.folds import split_into_folds
from leafwise.reporting.imputation_error import add_imputation_variance
from leafwise.reporting.money import compute_monetary_profits
from leafwise.segmentation.rewards import compute_expected_profits
from leafwise.segmentation.segments import Segmentation, assign_segments


class CrossFitFold(NamedTuple):
    counts: Counts
    out_of_fold_fit: Segmentation


class BatchStartState(NamedTuple):
    """The exploration shares and the fit at the start of a batch."""

    explore_shares: dict[str, float]  # of the exploration sample, by offer; no offer has the rest
    fit: Segmentation | None  # None if unusable, for example because the offers have changed
    has_constant_shares: bool = True  # no revision changed `explore_shares` during the batch


@dataclass(frozen=True)
class AnalysisDataset:
    """An experiment's mature trials and observations, with cached views and fits.

    Totals and the served model use trials. Tests and intervals use observations. Amounts are capped
    in every view except the raw ones. Fits take no imputed amounts, and profits do.

    Attributes:
        experiment: The spec.
        raw_counts: The trial rows and the observation rows, including those that got no offer.
        get_batch_start: Returns the state at the start of a batch, or None if none is recorded.
    """

    experiment: Experiment
    raw_counts: Counts
    get_batch_start: Callable[[int], BatchStartState | None] = lambda _: None
    _fits_by_batch: dict[int, Segmentation] = field(default_factory=dict, init=False)

    @cached_property
    def raw_trials(self) -> Counts:
        return self.raw_counts.select_trials()

    @cached_property
    def raw_observations(self) -> Counts:
        return self.raw_counts.select_observations()

    @cached_property
    def capped_counts(self) -> Counts:
        return cap_amounts(self.experiment, self.raw_counts)

    @cached_property
    def imputed_counts(self) -> Counts:
        """`capped_counts`, with missing amounts imputed if profit depends on them.

        `valued_conversions` counts the reported amounts, unless there are none and all conversions
        have their offer's value.
        """
        if not self.experiment.uses_amounts:
            return self.capped_counts
        capped = self.capped_counts
        imputed = add_imputation_variance(capped, impute_amounts(self.experiment, capped))
        if imputed is capped or not capped.valued_conversions.any():
            return imputed
        return replace(imputed, valued_conversions=capped.valued_conversions)

    @cached_property
    def offered_trials(self) -> Counts:
        """The trials of `imputed_counts` that got an offer, over which profit is totaled."""
        return self.select_offered_rows(self.imputed_counts.select_trials())

    @cached_property
    def deflated_observations(self) -> Counts:
        """The observations of `imputed_counts`, with a user's repeat views counted as one."""
        return self.deflate_observations(self.imputed_counts)

    @cached_property
    def observations(self) -> Counts:
        """`deflated_observations`, with imputed probabilities."""
        return self._impute_probabilities(self.deflated_observations)

    @cached_property
    def offered_observations(self) -> Counts:
        """The rows of `observations` that got an offer."""
        return self.select_offered_rows(self.observations)

    @cached_property
    def training_trials(self) -> Counts:
        """The trials of `capped_counts`, deflated like `observations`."""
        if np.array_equal(self.raw_counts.is_trial, self.raw_counts.is_observation):
            return self._training_observations  # the same rows, so avoid a second copy
        return self.capped_counts.select_trials().deflate_repeat_views()

    @cached_property
    def _training_observations(self) -> Counts:
        if self.imputed_counts is self.capped_counts:
            return self.observations
        return self._impute_probabilities(self.deflate_observations(self.capped_counts))

    @cached_property
    def observations_by_batch(self) -> dict[int, Counts]:
        return dict(self.observations.group_by_batch())

    @cached_property
    def is_audience_targeted(self) -> bool:
        """Whether most adaptively assigned units lack a probability, which requests always log."""
        counts = self.observations
        adaptive_units = np.where(counts.randomized | counts.restricted, 0.0, counts.units)
        return bool(adaptive_units @ np.isnan(counts.probability) > adaptive_units.sum() / 2)

    def get_fit_before_batch(self, batch: int) -> Segmentation:
        """Return the recorded fit at the start of `batch`, or else a fit of the earlier batches."""
        if batch not in self._fits_by_batch:
            start_state = self.get_batch_start(batch)
            if start_state and start_state.fit:
                fit = start_state.fit
            else:
                trials = self.training_trials
                fit = fit_model(self.experiment, trials.filter_rows(trials.batch < batch))
            self._fits_by_batch[batch] = fit
        return self._fits_by_batch[batch]

    def get_explore_shares(self, batch: int) -> FloatArray:
        """Return the share of each offer, then of no offer, in the exploration sample of `batch`.

        An offer that was added later, or retired or suspended earlier, has a share of 0. If the
        batch's start is not recorded, the share of no offer is the observed one.
        """
        experiment = self.experiment
        start_state = self.get_batch_start(batch)
        if start_state and any(start_state.explore_shares.values()):
            recorded = start_state.explore_shares
            shares = np.array([recorded.get(name, 0.0) for name in experiment.offer_names])
            no_offer_share = max(round(1 - shares.sum(), 6), 0.0)
        else:
            if batch == 0 and experiment.has_share_constraints:
                shares = compute_initial_shares(experiment)[:-1]
            else:
                first_batches, last_batches = self._active_batch_ranges
                is_active = (first_batches <= batch) & (batch <= last_batches)
                shares = np.where(is_active, [offer.weight for offer in experiment.offers], 0.0)
            no_offer_share = self._observe_no_offer_share(batch)
        return np.append((1 - no_offer_share) * shares / (shares.sum() or 1), no_offer_share)

    def _observe_no_offer_share(self, batch: int) -> float:
        if not (self.experiment.has_no_offer_arm and batch in self.observations_by_batch):
            return 0.0
        counts = self.observations_by_batch[batch]
        units = counts.units * counts.randomized
        return float(units @ (counts.offer == self.experiment.no_offer_index) / (units.sum() or 1))

    @cached_property
    def batches_without_baseline(self) -> IntArray:
        """The batches in which some units could not have got the control, or else no offer."""
        counts = self.observations
        is_supported, _ = find_baseline_support(
            self.experiment, counts, self.get_fit_before_batch, self.get_explore_shares
        )
        return np.unique(
            counts.batch[~is_supported & (counts.probability < 1) & ~counts.restricted]
        )

    @cached_property
    def _active_batch_ranges(self) -> tuple[FloatArray, FloatArray]:
        """Each offer's first and last batch, inferred from its units. An active one has no end."""
        offers, counts = self.experiment.offers, self.offered_observations
        first_batches = np.full(len(offers), np.inf)
        last_batches = np.full(len(offers), -np.inf)
        np.minimum.at(first_batches, counts.offer, counts.batch)
        np.maximum.at(last_batches, counts.offer, counts.batch)
        is_active = [offer.is_active for offer in offers]
        return (
            np.minimum(first_batches, counts.batch.max(initial=0)),
            np.where(is_active, np.inf, last_batches),
        )

    @cached_property
    def cross_fit_folds(self) -> tuple[CrossFitFold, CrossFitFold]:
        """The observations in two folds, each with a fit of the other fold."""
        first, second = self._folds
        first_fit, second_fit = (fit_model(self.experiment, fold) for fold in self._training_folds)
        return CrossFitFold(first, second_fit), CrossFitFold(second, first_fit)

    @cached_property
    def first_batch_fold(self) -> CrossFitFold:
        """One fold's observations, with a fit of the other fold that later batches do not alter."""
        first = self._training_folds[0]
        training = first.filter_rows(first.batch == self.offered_observations.batch.min())
        return CrossFitFold(self._folds[1], fit_model(self.experiment, training))

    @cached_property
    def _folds(self) -> tuple[Counts, Counts]:
        return split_into_folds(self.observations)

    @cached_property
    def _training_folds(self) -> tuple[Counts, Counts]:
        if self._training_observations is self.observations:
            return self._folds
        return split_into_folds(self._training_observations)

    def compute_profits(self, counts: Counts) -> Moments:
        """Return each row's profit in money. That of no offer is 0 unless it is a measured arm."""
        experiment = self.experiment
        profits = compute_monetary_profits(
            experiment, counts, include_skewness=experiment.uses_amounts
        )
        has_offer = counts.offer != experiment.no_offer_index
        if experiment.has_no_offer_arm or has_offer.all():
            return profits
        return profits.apply_affine_transform(has_offer.astype(np.float64))

    def assign_segments(self, fit: Segmentation, counts: Counts) -> IntArray:
        """Return the index of the segment of `fit` for each row of `counts`."""
        return assign_segments(fit.tree, self.experiment.covariates, counts.covariates)

    def select_offered_rows(self, counts: Counts) -> Counts:
        return counts.filter_rows(counts.offer != self.experiment.no_offer_index)

    def deflate_observations(self, counts: Counts) -> Counts:
        """Return the observations in `counts`, with a user's repeat views counted as one.

        If no offer is a measured arm, its rows are omitted unless they have a logged probability.
        """
        is_included = counts.is_observation
        if self.experiment.has_no_offer_arm:
            has_offer = counts.offer != self.experiment.no_offer_index
            is_included = is_included & (has_offer | ~np.isnan(counts.probability))
        return counts.filter_rows(is_included).deflate_repeat_views()

    def _impute_probabilities(self, counts: Counts) -> Counts:
        """In a fully randomized batch, replace a missing probability with the offer's share."""
        _, batch_indices = np.unique(counts.batch, return_inverse=True)
        is_fully_randomized = (np.bincount(batch_indices, ~counts.randomized) == 0)[batch_indices]
        cells = batch_indices * (len(self.experiment.offers) + 1) + counts.offer
        cell_units = np.bincount(cells, counts.units)[cells]
        batch_units = np.bincount(batch_indices, counts.units)[batch_indices]
        shares = cell_units / np.maximum(batch_units, 1)
        is_imputed = is_fully_randomized & np.isnan(counts.probability) & (cell_units > 0)
        return replace(counts, probability=np.where(is_imputed, shares, counts.probability))


def select_best_offers(experiment: Experiment, fit: Segmentation) -> IntArray:
    """Return the best active offer by segment, or no offer if a policy could choose that."""
    allowed_offers = np.array(experiment.active_offer_indices)
    if experiment.control_index is None and not experiment.is_best_offer:
        allowed_offers = np.append(allowed_offers, experiment.no_offer_index)
    profits = compute_expected_profits(experiment, fit)[:, allowed_offers]
    return np.asarray(allowed_offers[profits.argmax(axis=1)])
