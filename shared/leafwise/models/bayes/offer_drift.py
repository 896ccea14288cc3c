"""Each offer's own movement over the periods, apart from the drift that all offers share.

An offer's log-odds can follow a random walk, have independent noise, and change at some period,
at once (a step) or from then on (a ramp). The fit averages over the volatilities, and over the
offer, period, shape and size of a change, by their evidence. Changes are added one at a time while
the last one is probable, so a stationary market gets nearly no movement.

The binomial likelihood is approximated as Gaussian: by (offer, period), a working response r with
the precision h. Offer intercepts and the shared drift are integrated out.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from leafwise.core.arrays import FloatArray
from leafwise.models.bayes.bayes_factors import normalize_log_weights
from leafwise.models.bayes.binning import BinnedCounts
from leafwise.models.bayes.intercepts import DRIFT_PRIOR, build_period_precision
from leafwise.models.bayes.likelihood import compute_log_odds, compute_rates
from leafwise.segmentation.segments import OfferChange

_VOLATILITY_PRIOR = {  # {(SD of a random-walk step, SD of the noise): prior probability}
    (0.0, 0.0): 0.92,
    (0.04, 0.0): 0.03,
    (0.12, 0.0): 0.01,
    (0.0, 0.08): 0.03,
    (0.0, 0.25): 0.01,
}
_CHANGE_SD_PRIOR = {0.2: 0.3, 0.6: 0.55, 1.5: 0.15}
_CHANGE_PROBABILITY = 0.015  # per period, that some offer changes
_FURTHER_CHANGE_PROBABILITY = 0.3  # given one
_MAX_CHANGE_COUNT = 8
_INTERCEPT_SD = 1.0
_PROJECTION_SD = 0.25  # of the log rate in a period, per share of it that is not observed yet
_MAX_SWEEP_COUNT = 6
_CONVERGENCE_TOLERANCE = 0.03

# A change is reported if it is this probable, and moves the odds by at least this log ratio.
_MIN_REPORTED_PROBABILITY = 0.95
_MIN_REPORTED_CHANGE = 0.1


@dataclass(frozen=True)
class OfferDrift:
    """Both tables are by (stratum and offer, period)."""

    log_odds: FloatArray
    relevance: FloatArray  # the share of a period's information that holds for the latest period
    changes: tuple[OfferChange, ...] = ()

    @classmethod
    def create_stationary(cls, cells: BinnedCounts) -> Self:
        shape = (cells.stratum_count * cells.offer_count, cells.period_count)
        return cls(np.zeros(shape), np.ones(shape))


class _Change(NamedTuple):
    probabilities: FloatArray  # by (offer, shape); the sum is the probability of the change
    log_odds: FloatArray  # by (offer, period), the posterior mean


def fit_offer_drift(cells: BinnedCounts, cell_log_odds: FloatArray) -> OfferDrift:
    """Fit the offers' movement around `cell_log_odds`, a fit in which they have none."""
    units, conversions, expected = map(
        cells.sum_by_offer_and_period,
        (cells.units, cells.conversions, cells.units * compute_rates(cell_log_odds)),
    )
    unobserved_shares = np.zeros(units.shape)
    if cells.unobserved_units is not None:
        unobserved = cells.sum_by_offer_and_period(cells.unobserved_units)
        unobserved_shares = unobserved / (unobserved + units + 1e-12)
    fitted = compute_log_odds(expected, units - expected)
    drift = OfferDrift.create_stationary(cells)
    changes: dict[int, OfferChange] = {}
    for stratum, (count, end) in enumerate(
        zip(cells.period_counts, cells.latest_periods + 1, strict=True)
    ):
        if count == 1:
            continue
        periods = slice(end - count, end)
        block = np.s_[stratum * cells.offer_count : (stratum + 1) * cells.offer_count, periods]
        model = _DriftModel(units[block], conversions[block], unobserved_shares[block])
        drift.log_odds[block], drift.relevance[block] = model.fit(fitted[block])
        for change in model.list_changes(cells.period_batches[periods].tolist()):
            changes.setdefault(change.offer, change)
    return OfferDrift(drift.log_odds, drift.relevance, tuple(changes.values()))


class _DriftModel:
    """One stratum. Arrays are by (volatility v, shared drift k, offer a, period t or shape m)."""

    def __init__(
        self, units: FloatArray, conversions: FloatArray, unobserved_shares: FloatArray
    ) -> None:
        self._units, self._conversions = units, conversions
        count = units.shape[1]
        periods = np.arange(count)
        since = np.maximum(periods - periods[1:, None] + 1, 0)
        self._shapes = np.vstack([since > 0, since[:-1] / since[:-1, -1:]])  # steps, then ramps
        walk_sds, noise_sds = np.array(list(_VOLATILITY_PRIOR)).T
        self._walk_variances = walk_sds**2
        self._walks = np.multiply.outer(walk_sds**2, np.minimum.outer(periods, periods))
        errors = _PROJECTION_SD * unobserved_shares
        self._covariances = (
            (self._walks + np.multiply.outer(noise_sds**2, np.eye(count)))[:, None]
            + errors[:, :, None] * errors[:, None]
            + _INTERCEPT_SD**2
        )
        self._shared_precisions = np.array(
            [build_period_precision(count, *sds) for sds in DRIFT_PRIOR]
        )
        self._log_priors = np.log(
            np.outer(list(_VOLATILITY_PRIOR.values()), list(DRIFT_PRIOR.values()))
        )
        self._log_priors += np.linalg.slogdet(self._shared_precisions).logabsdet / 2
        self._changes: list[_Change] = []
        self._log_odds = np.zeros(units.shape)

    def fit(self, fitted: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the two tables of `OfferDrift`, given the log-odds `fitted` without movement."""
        has_units = self._units > 0
        # `fitted` includes an estimate of the shared drift, which is fitted here again.
        weights = self._units * compute_rates(fitted) + 1e-12
        centered = fitted - np.average(fitted, 1, weights, keepdims=True)
        movement = np.average(centered, 0, weights) * has_units
        offset = fitted - movement
        self._changes = [_Change(np.zeros(0), np.zeros(fitted.shape))]
        for _ in range(_MAX_SWEEP_COUNT + _MAX_CHANGE_COUNT):
            rates = compute_rates(offset + movement)
            precisions = self._units * rates * (1 - rates)
            steps = (self._conversions - self._units * rates) / (precisions + 1e-12)
            responses = movement + steps
            self._linearize(precisions)
            for index in range(len(self._changes)):
                others = sum(c.log_odds for i, c in enumerate(self._changes) if i != index)
                self._changes[index], posteriors = self._fit_change(responses - others, index)
            jumps = sum(change.log_odds for change in self._changes)
            _, residuals = self._compute_residuals(responses - jumps)
            self._log_odds = jumps + np.einsum(
                "vk,vts,vkas->at", posteriors, self._walks, residuals
            )
            step = steps - np.tensordot(posteriors, residuals) / (precisions + 1e-12)
            step = np.where(precisions > 1e-6, step, 0.0).clip(-1, 1)
            movement += step
            last_probability = self._changes[-1].probabilities.sum()
            is_stationary = np.abs(self._log_odds).max() < _CONVERGENCE_TOLERANCE
            if last_probability > 0.5 and len(self._changes) < _MAX_CHANGE_COUNT:
                self._changes.append(_Change(np.zeros(0), np.zeros(fitted.shape)))
            elif np.abs(step).max() < _CONVERGENCE_TOLERANCE or is_stationary:
                break
        self._changes = [change for change in self._changes if change.probabilities.size]

        # Under a walk, a period's information is diluted by that of the later periods.
        later = precisions[:, ::-1].cumsum(axis=1)[:, ::-1] - precisions
        variances = np.multiply.outer(self._walk_variances, later * np.arange(len(later.T))[::-1])
        relevance = np.tensordot(posteriors.sum(axis=1), 1 / (1 + variances / 2), 1)
        for change in self._changes:
            relevance *= 1 - change.probabilities @ (1 - self._shapes)
        return self._log_odds, relevance.clip(1e-6, 1)

    def list_changes(self, period_batches: list[int]) -> list[OfferChange]:
        """Return the offers whose change is established."""
        unchanged = np.prod([1 - c.probabilities.sum(axis=1) for c in self._changes], axis=0)
        shape_probabilities = sum(change.probabilities for change in self._changes)
        starts = (self._shapes > 0).argmax(axis=1)
        changes = []
        for offer in np.flatnonzero(1 - unchanged > _MIN_REPORTED_PROBABILITY).tolist():
            start = int(np.bincount(starts, np.asarray(shape_probabilities)[offer]).argmax())
            size = self._log_odds[offer, -1] - self._log_odds[offer, :start].mean()
            if abs(size) > _MIN_REPORTED_CHANGE:
                probability = min(float(1 - unchanged[offer]), 1.0)
                ratio = float(np.exp(size))
                changes.append(OfferChange(offer, period_batches[start], ratio, probability))
        return changes

    def _linearize(self, precisions: FloatArray) -> None:
        """Compute what depends on h alone.

        W[v, a] is the precision of offer a's responses given the shared drift, whose posterior
        covariance is S[v, k]. A shape z has the information z W z − z W S W z.
        """
        outer = np.sqrt(precisions[:, :, None] * precisions[:, None])
        scaled = np.eye(precisions.shape[1]) + outer * self._covariances
        self._weights = outer * np.linalg.inv(scaled)
        shared_precisions = self._weights.sum(axis=1)[:, None] + self._shared_precisions
        self._shared_covariances = np.linalg.inv(shared_precisions)
        self._log_normalizers = (
            self._log_priors
            - np.linalg.slogdet(scaled).logabsdet.sum(axis=1)[:, None] / 2
            - np.linalg.slogdet(shared_precisions).logabsdet / 2
        )
        weighted = (self._shapes @ self._weights)[:, None]
        projected = self._shapes - weighted @ self._shared_covariances[:, :, None]
        self._information = np.maximum((weighted * projected).sum(axis=-1), 0)

    def _compute_residuals(self, responses: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the log evidence by (v, k), and h × the residuals by (v, k, a, t)."""
        weighted = np.matvec(self._weights, responses)
        shared = np.matvec(self._shared_covariances, weighted.sum(axis=1)[:, None])
        residuals = weighted[:, None] - np.matvec(self._weights[:, None], shared[:, :, None])
        return self._log_normalizers - np.tensordot(residuals, responses) / 2, residuals

    def _fit_change(self, responses: FloatArray, index: int) -> tuple[_Change, FloatArray]:
        """Return the posterior of one change in `responses`, and that of (v, k)."""
        log_evidence, residuals = self._compute_residuals(responses)
        scores = residuals @ self._shapes.T
        prior_variances = np.array(list(_CHANGE_SD_PRIOR))[:, None, None, None, None] ** 2
        shrinkage = 1 / (1 + prior_variances * self._information)
        sizes = prior_variances * shrinkage * scores
        probability = 1 - (1 - _CHANGE_PROBABILITY) ** (responses.shape[1] - 1)
        probability = _FURTHER_CHANGE_PROBABILITY if index else probability
        priors = np.array(list(_CHANGE_SD_PRIOR.values())) * probability / scores[0, 0].size
        log_weights = (sizes * scores + np.log(shrinkage)) / 2 + log_evidence[:, :, None, None]
        log_weights += np.log(priors).reshape(prior_variances.shape)
        weights, _ = normalize_log_weights(
            np.append(log_evidence + np.log1p(-probability), log_weights)
        )
        unchanged = weights[: log_evidence.size].reshape(log_evidence.shape)
        weights = weights[log_evidence.size :].reshape(log_weights.shape)
        change = _Change(
            weights.sum(axis=(0, 1, 2)), (weights * sizes).sum(axis=(0, 1, 2)) @ self._shapes
        )
        return change, unchanged + weights.sum(axis=(0, 3, 4))
