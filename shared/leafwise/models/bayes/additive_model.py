"""The additive part of the model: a curve per covariate and offer, fitted by backfitting.

A curve is a sum of terms. An ordered covariate has a linear and a quadratic term, and a
missing-value indicator. A factor has one term, with an effect per level. Each term is excluded,
or included at one of the scales in `bayes_factors`. The inclusion probability and the typical
scale are hyperparameters, learned from all terms together. So the evidence chooses between a few
large effects (sparse) and many small ones (dense).
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from leafwise.core.arrays import FloatArray
from leafwise.models.bayes import bayes_factors
from leafwise.models.bayes.binning import BinnedCounts
from leafwise.models.bayes.kernels import (
    GRADIENT,
    HESSIAN,
    BinCodes,
    GradientHessianArray,
    add_all_offer_effects,
    apply_newton_step,
    create_row_indices,
    sum_column_derivatives,
)
from leafwise.models.bayes.likelihood import compute_derivatives

# {expected number of relevant covariates: prior probability}. A prior on the number makes each of
# 3 covariates more likely to be relevant than each of 30.
_RELEVANT_COUNT_PRIOR = {0.0: 0.04, 0.7: 0.11, 2.2: 0.4, 5.0: 0.3, 64.0: 0.15}
_MAX_INCLUSION_PROBABILITY = 0.95
_DENSE_PRIOR = 0.95  # that every covariate has a small effect
_VALUE_BASIS_WEIGHT = 0.85  # of a covariate's value in its linear term; the rest is its rank
_FACTOR_POWER = 0.7  # at 0.5, a factor's effects have the variance of a linear term's
_QUADRATIC_PRIOR_WEIGHT = 0.2  # inclusion probability, relative to a linear term's
_MAX_TERMS_PER_COLUMN = 3
_MAX_SWEEP_COUNT = 8
_CONVERGENCE_TOLERANCE = 1.0  # sweeps stop when every step changes the log-likelihood by less
_MIN_STEP_GAIN = 0.01  # a smaller change in log-likelihood does not justify a pass over the cells


@dataclass(frozen=True)
class AdditiveModel:
    effect_tables: list[FloatArray]  # per covariate: log-odds by (bin, offer)
    fitted_log_odds: FloatArray  # per cell, for its assigned offer
    penalty: float  # the gain in log-likelihood minus the log evidence
    max_log_evidence: float  # against no effects, at the best hyperparameter setting

    def add_log_odds(self, log_odds: FloatArray, codes: BinCodes) -> None:
        """Add the effects at the contexts `codes` to `log_odds`, which is by (context, offer)."""
        rows = create_row_indices(len(log_odds))
        for column_codes, table in zip(codes, self.effect_tables, strict=False):
            add_all_offer_effects(rows, column_codes, table, log_odds)


@dataclass
class _AdditiveTerm:
    index: int
    basis: FloatArray | None  # by bin, with variance 1; None gives each bin a separate effect
    prior_weight: float  # multiplies the inclusion probability
    effect_table: FloatArray  # (bins, offers)
    level_scale: float  # without a basis: the multiplier of the effects' prior scale
    gain: float = 0.0


class _TermEvidence(NamedTuple):
    gradients: FloatArray  # (effects, offers)
    hessians: FloatArray  # (effects, offers)
    scaled_bayes_factors: FloatArray  # by scale, divided by exp(log_scale)
    log_scale: float


def fit_additive_model(cells: BinnedCounts, offset: FloatArray) -> AdditiveModel:
    """Fit a curve per covariate to `cells`, on top of the per-cell log-odds `offset`."""
    return _Backfitter(cells).fit(offset)


class _Backfitter:
    def __init__(self, cells: BinnedCounts) -> None:
        self._cells = cells
        priors, scale_probabilities = bayes_factors.build_scale_priors()
        inclusion = np.array(list(_RELEVANT_COUNT_PRIOR)) / max(len(cells.bins) - 1, 1)
        # These three arrays have a row per hyperparameter setting.
        self._scale_probabilities = np.tile(scale_probabilities, (len(_RELEVANT_COUNT_PRIOR), 1))
        self._inclusion = np.repeat(inclusion.clip(0, _MAX_INCLUSION_PROBABILITY), len(priors))
        self._log_priors = np.log(np.outer(list(_RELEVANT_COUNT_PRIOR.values()), priors).ravel())
        dense_priors, dense_probabilities = bayes_factors.build_dense_scale_priors()
        self._scale_probabilities = np.vstack([self._scale_probabilities, dense_probabilities])
        self._inclusion = np.append(self._inclusion, np.ones(len(dense_priors)))
        self._log_priors = np.append(
            self._log_priors + np.log1p(-_DENSE_PRIOR), np.log(_DENSE_PRIOR * dense_priors)
        )
        self._log_bayes_factors = np.zeros(
            (_MAX_TERMS_PER_COLUMN * len(cells.bins), len(self._log_priors))
        )

    def fit(self, offset: FloatArray) -> AdditiveModel:
        cells = self._cells
        columns = range(len(cells.bins) - 1)
        fitted = np.zeros(len(cells))
        derivatives = compute_derivatives(cells, offset)
        terms = [self._create_terms(column) for column in columns]
        tables = [np.zeros_like(column_terms[0].effect_table) for column_terms in terms]
        cached_sums = {column: self._sum_derivatives(column, derivatives) for column in columns}
        # Fitting the strongest covariate first keeps a correlated proxy from taking its effect.
        strengths = [
            max(self._update_evidence(term, sums).log_scale for term in terms[column])
            for column, sums in cached_sums.items()
        ]
        order = sorted(columns, key=lambda column: -strengths[column])
        for sweep in range(_MAX_SWEEP_COUNT):
            step_gains = []
            for column in order:
                sums = cached_sums.pop(column, None)
                if sums is None:
                    sums = self._sum_derivatives(column, derivatives)
                for term in terms[column]:
                    self._update_term(term, sums)
                step = sum(term.effect_table for term in terms[column]) - tables[column]
                step_gains.append(float((sums[..., HESSIAN] * step**2).sum() / 2))
                if step_gains[-1] > _MIN_STEP_GAIN:
                    apply_newton_step(cells.codes[column], cells.offer, step, derivatives, fitted)
                    tables[column] += step
                    cached_sums.clear()
            if max(step_gains, default=0.0) < _CONVERGENCE_TOLERANCE:
                break
            if sweep > 0:
                order = [column for column in order if tables[column].any()]
            derivatives = compute_derivatives(cells, offset, fitted)
        _, log_evidence = self._compute_setting_posteriors()
        max_log_evidence = float(self._log_bayes_factors.sum(axis=0).max())
        gain = sum(term.gain for column_terms in terms for term in column_terms)
        return AdditiveModel(tables, fitted, gain - log_evidence, max_log_evidence)

    def _compute_setting_posteriors(self) -> tuple[FloatArray, float]:
        """Return each hyperparameter setting's posterior probability, and the log evidence."""
        return bayes_factors.normalize_log_weights(
            self._log_priors + self._log_bayes_factors.sum(axis=0)
        )

    def _sum_derivatives(
        self, column: int, derivatives: GradientHessianArray
    ) -> GradientHessianArray:
        """Sum `derivatives` by (bin of `column`, offer), and damp large Newton steps."""
        cells = self._cells
        sums = sum_column_derivatives(
            cells.codes[column],
            cells.offer,
            derivatives,
            len(cells.bins[column]),
            cells.offer_count,
        )
        gradient, hessian = sums[..., GRADIENT], sums[..., HESSIAN]
        # Far from the optimum a Newton step overshoots, so use the secant's curvature instead.
        excess = np.maximum(np.abs(gradient) - 2 * np.sqrt(hessian), 1e-9) / (hessian + 1)
        sums[..., HESSIAN] = (hessian + 1e-12) * (excess / np.log1p(excess))
        return sums

    def _create_terms(self, column: int) -> list[_AdditiveTerm]:
        bases: list[tuple[FloatArray | None, float]] = [(None, 1.0)]
        units = self._cells.units_by_bin[column]
        if self._cells.bins[column].is_ordered and np.count_nonzero(units[:-1]) > 2:
            shares = units[:-1] / units[:-1].sum()
            ranks = _standardize_basis(shares.cumsum() - shares / 2, shares)
            values = _standardize_basis(self._cells.bins[column].centers, shares)
            linear = _standardize_basis(ranks + _VALUE_BASIS_WEIGHT * (values - ranks), shares)
            quadratic = _standardize_basis(linear**2 - linear * (shares @ linear**3), shares)
            bases = [
                (np.append(linear, 0.0), 1.0),
                (np.append(quadratic, 0.0), _QUADRATIC_PRIOR_WEIGHT),
            ]
            if units[-1]:
                missing_indicator = np.append(np.zeros(len(shares)), 2.0)
                bases.append((missing_indicator, 1.0))
        shape = (len(units), self._cells.offer_count)
        level_scale = max(1 - ((units / units.sum()) ** 2).sum(), 0.1) ** -_FACTOR_POWER
        first_index = _MAX_TERMS_PER_COLUMN * column
        return [
            _AdditiveTerm(first_index + index, basis, weight, np.zeros(shape), level_scale)
            for index, (basis, weight) in enumerate(bases)
        ]

    def _update_evidence(self, term: _AdditiveTerm, sums: GradientHessianArray) -> _TermEvidence:
        """Store and return the evidence for `term`, with the other terms held fixed."""
        bin_hessians = sums[..., HESSIAN]
        shares = bin_hessians / bin_hessians.sum(axis=0)
        bin_gradients = sums[..., GRADIENT] + bin_hessians * term.effect_table
        bin_gradients -= shares * bin_gradients.sum(axis=0)
        if term.basis is None:
            gradients = term.level_scale * bin_gradients
            hessians = term.level_scale**2 * bin_hessians
            # Centering removes one degree of freedom, so remove one average Occam factor.
            log_occam = bayes_factors.compute_log_bayes_factors(np.zeros_like(gradients), hessians)
            log_factors = (
                bayes_factors.compute_log_bayes_factors(gradients, hessians).sum(axis=0)
                - shares.mean(axis=1) @ log_occam
            )
        else:
            centered = term.basis[:, None] - term.basis @ shares
            gradients = (term.basis @ bin_gradients)[None]
            hessians = (bin_hessians * centered**2).sum(axis=0)[None]
            log_factors = bayes_factors.compute_log_bayes_factors(gradients, hessians)[0]
        log_scale = max(float(log_factors.max()), 0.0)
        factors = np.exp(log_factors - log_scale)
        inclusion = self._inclusion * term.prior_weight
        setting_factors = self._scale_probabilities @ factors
        mixture = (1 - inclusion) * np.exp(-log_scale) + inclusion * setting_factors
        self._log_bayes_factors[term.index] = log_scale + np.log(mixture + 1e-300)
        return _TermEvidence(gradients, hessians, factors, log_scale)

    def _update_term(self, term: _AdditiveTerm, sums: GradientHessianArray) -> None:
        """Set `term`'s effects to their posterior mean, and update the gradients in `sums`."""
        gradients, hessians, factors, log_scale = self._update_evidence(term, sums)
        posteriors, _ = self._compute_setting_posteriors()
        normalizers = np.exp(log_scale - self._log_bayes_factors[term.index])
        inclusion_weights = posteriors * self._inclusion * term.prior_weight * normalizers
        scale_weights = (inclusion_weights @ self._scale_probabilities) * factors
        effects = bayes_factors.compute_mean_effects(
            gradients, hessians, np.repeat(scale_weights[None], len(gradients), axis=0)
        )
        term.gain = float((gradients * effects - hessians * effects**2 / 2).sum())
        table = (term.level_scale if term.basis is None else term.basis[:, None]) * effects
        bin_hessians = sums[..., HESSIAN]
        table -= (bin_hessians * table).sum(axis=0) / bin_hessians.sum(axis=0)
        sums[..., GRADIENT] -= bin_hessians * (table - term.effect_table)
        term.effect_table = table


def _standardize_basis(values: FloatArray, shares: FloatArray) -> FloatArray:
    """Return the z-scores of `values` under the weights `shares`, clipped to ±4."""
    centered = values - shares @ values
    z_scores: FloatArray = centered / np.sqrt(shares @ centered**2 + 1e-12)
    return z_scores.clip(-4, 4)
