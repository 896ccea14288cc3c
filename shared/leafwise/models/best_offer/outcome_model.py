"""Estimates each offer's mean outcome from sums by (batch, offer), at the average batch effect."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit, logit

from leafwise.core.arrays import BoolArray, FloatArray
from leafwise.data.moments import Moments
from leafwise.experiment import Experiment
from leafwise.experiment.sections import Prior
from leafwise.models.best_offer.random_effects import RandomEffectsFit
from leafwise.models.costs import divide_or_default

_DEFAULT_RELATIVE_SD = 0.3  # between offers, as a fraction of their mean
_VALUE_ELASTICITY = 0.7  # a plausible decrease in log-odds per unit of log conversion value
_POOLED_VARIANCE_WEIGHT = 20.0  # in conversions, against an offer's or a batch's sample variance
_MAX_NEWTON_STEP_COUNT = 30
_MAX_TARGET_Z_SCORE = 2.5  # an offer is unlikely to reach a more distant target in any case
_MIN_INTERACTION_Z_SCORE = 2.0  # below it, an offer has one effect on first and repeat trials


@dataclass(frozen=True)
class StratifiedSums:
    """The data. Each stratum lies within one batch, and has its own batch effect."""

    moments: Moments  # by (stratum, offer), of a trial's amount
    orders: Moments  # the same, of the converted trials that have an amount
    is_repeat: BoolArray  # by stratum
    mix: FloatArray  # by (is_repeat, offer): the shares of trials at which to evaluate an offer
    design_effect: float  # multiplies the variance of a trial's outcome


@dataclass(frozen=True)
class MeanEstimate:
    """Each offer's mean rate or mean amount."""

    random_effects: RandomEffectsFit
    means: FloatArray
    components: FloatArray  # by (is_repeat, offer): the terms of `means`
    mean_derivatives: FloatArray  # ∂ mean / ∂ offer effect
    unit_variances: FloatArray
    intercept_sd: float  # of the intercept that all offers share, on the scale of the effects

    def compute_sds(self, comparator_weights: FloatArray | None = None) -> FloatArray:
        """Return the posterior SDs of `means`; see `compute_contrast_variances` for the weights."""
        variances = self.random_effects.variances
        if comparator_weights is not None:
            variances = self.random_effects.compute_contrast_variances(comparator_weights)
        return np.asarray(np.sqrt(variances) * self.mean_derivatives)

    @property
    def shrinkage(self) -> FloatArray:
        """Each mean without the prior minus the mean with it, to first order."""
        return np.asarray(
            self.mean_derivatives
            * (self.random_effects.unshrunk_effects - self.random_effects.offer_effects)
        )


@dataclass(frozen=True)
class OutcomeEstimate:
    """The outcome per unit: `rates` × `amount_scale` × `amounts`. A factor that is None is 1."""

    rates: MeanEstimate | None
    amounts: MeanEstimate | None
    amount_scale: FloatArray

    @property
    def _mean_rates(self) -> FloatArray:
        return self.rates.means if self.rates else np.ones(len(self.amount_scale))

    @property
    def _mean_amounts(self) -> FloatArray:
        return self.amount_scale * self.amounts.means if self.amounts else self.amount_scale

    @property
    def means(self) -> FloatArray:
        return self._mean_rates * self._mean_amounts

    @property
    def sample_means(self) -> FloatArray:
        rate_shrinkage = self.rates.shrinkage if self.rates else 0.0
        amount_shrinkage = self.amounts.shrinkage if self.amounts else 0.0
        sample_amounts = self._mean_amounts + self.amount_scale * amount_shrinkage
        return (self._mean_rates + rate_shrinkage) * sample_amounts

    @property
    def unit_variances(self) -> FloatArray:
        rate_variances = self.rates.unit_variances if self.rates else 0.0
        amount_variances = self.amounts.unit_variances if self.amounts else 0.0
        return (
            rate_variances * self._mean_amounts**2
            + self._mean_rates * self.amount_scale**2 * amount_variances
        )

    @property
    def intercept_sensitivities(self) -> FloatArray:
        """By (factor, offer), the change in `means` per SD of the factor's shared intercept."""
        factors = (
            (self.rates, self._mean_amounts),
            (self.amounts, self._mean_rates * self.amount_scale),
        )
        return np.array(
            [
                estimate.intercept_sd * estimate.mean_derivatives * multiplier
                for estimate, multiplier in factors
                if estimate
            ]
        )

    def compute_sds(
        self, comparator_weights: FloatArray | None, skew_correction: FloatArray | float
    ) -> FloatArray:
        """Return the SDs of `means`, with the rates' SDs multiplied by `skew_correction`."""
        rate_sds = self.rates.compute_sds(comparator_weights) if self.rates else 0.0
        amount_sds = self.amounts.compute_sds(comparator_weights) if self.amounts else 0.0
        rate_sds = skew_correction * rate_sds
        amount_sds = self.amount_scale * amount_sds
        return np.sqrt(
            (rate_sds * self._mean_amounts) ** 2
            + amount_sds**2 * (self._mean_rates**2 + rate_sds**2)
        )

    def compute_skew_correction(self, target_outcomes: FloatArray) -> FloatArray | float:
        """Return the factor for each rate's SD that matches P(outcome > `target_outcomes`)."""
        if self.rates is None:
            return 1.0
        target_rates = target_outcomes / np.maximum(self._mean_amounts, 1e-300)
        return _compute_rate_skew_correction(self.rates, target_rates)


def estimate_outcomes(
    experiment: Experiment, sums: StratifiedSums
) -> tuple[MeanEstimate, OutcomeEstimate]:
    """Return the conversion rates and the outcomes.

    Amounts are modeled separately from rates where possible, so a rare large one is no outlier.
    """
    values = np.array(experiment.conversion_values)
    prior, unit_variance = experiment.prior, experiment.s2
    ones = np.ones(len(values))
    if not experiment.uses_amounts:
        rates = _estimate_rates(sums, values, prior, unit_variance)
        return rates, OutcomeEstimate(rates, None, ones)
    rates = _estimate_rates(sums, values, None, None)
    if prior or unit_variance:
        return rates, OutcomeEstimate(None, _estimate_amounts(sums, prior, unit_variance), ones)
    if not sums.orders.units.any():
        return rates, OutcomeEstimate(rates, None, values / experiment.margins)
    per_conversion = sums.orders.apply_affine_transform(1 / values)
    conversion_mix = rates.components / rates.components.sum(axis=0)
    amount_sums = replace(sums, moments=per_conversion, mix=conversion_mix)
    amounts = _estimate_amounts(amount_sums, None, None)
    return rates, OutcomeEstimate(rates, amounts, values)


def _estimate_rates(
    sums: StratifiedSums,
    conversion_values: FloatArray,
    prior: Prior | None,
    unit_variance: float | None,
) -> MeanEstimate:
    """Fit a logistic regression, in which a batch effect multiplies the odds of every offer.

    Variances come from the shrunken rates, so an offer with no conversions has a nonzero variance.
    """
    units, conversions = sums.moments.units, sums.moments.conversions
    prior_rate = prior.mean if prior else 0.5
    # The pseudocount is the number of units that holds half an event of the rarer outcome.
    pseudocount = 0.5 / min(prior_rate, 1 - prior_rate)
    pooled_rate = (conversions.sum() + pseudocount * prior_rate) / (units.sum() + pseudocount)
    pseudocount = 0.5 / min(pooled_rate, 1 - pooled_rate)

    def smooth_log_odds(
        events: FloatArray, trials: FloatArray, target_rate: FloatArray | float
    ) -> FloatArray:
        return np.asarray(logit((events + pseudocount * target_rate) / (trials + pseudocount)))

    batch_units = units.sum(axis=1)
    offsets = smooth_log_odds(conversions.sum(axis=1), batch_units, pooled_rate)[:, None]
    log_odds = smooth_log_odds(conversions, units, expit(offsets))
    typical_sd = prior.sd / (prior.mean * (1 - prior.mean)) if prior else _DEFAULT_RELATIVE_SD
    # Offers with different values may have similar rates, or equally well similar revenues.
    log_values = np.log(conversion_values)
    extra_variances = (_VALUE_ELASTICITY * (log_values - log_values.mean())) ** 2
    dispersion = unit_variance / (pooled_rate * (1 - pooled_rate)) if unit_variance else 1.0
    dispersion *= sums.design_effect
    for _ in range(_MAX_NEWTON_STEP_COUNT):  # iteratively reweighted least squares
        rates = expit(log_odds)
        derivatives = np.maximum(rates * (1 - rates), 1e-15)
        fit = RandomEffectsFit.from_table(
            log_odds - offsets + (conversions / np.maximum(units, 1) - rates) / derivatives,
            units * derivatives / dispersion,
            typical_sd,
            has_prior=prior is not None,
            ridge_precision=0.1,
            extra_variances=extra_variances,
        )
        step = offsets + fit.batch_effects[:, None] + fit.offer_effects - log_odds
        log_odds += np.clip(step, -2, 2)
        if np.abs(step).max() < 0.01:
            break

    # Move from the posterior mode to the mean, at an intercept that reproduces the pooled rate.
    prior_variance_part = fit.variances * (1 - fit.loadings.sum(axis=0))
    mean_shift = np.minimum(prior_variance_part / 2, 1) * (1 - 2 * expit(log_odds).mean(axis=0))
    fitted_rate = np.clip(np.average(expit(log_odds + mean_shift), weights=units), 1e-15, 1 - 1e-15)
    batch_rates = expit(offsets[:, 0] + fit.batch_effects)
    fitted = expit(log_odds)
    residuals = _estimate_interactions(
        sums.is_repeat, units, conversions - units * fitted, dispersion * fitted * (1 - fitted)
    )
    components = np.zeros_like(sums.mix)
    # First and repeat trials can have very different rates, so their log-odds are not averaged.
    for is_repeat in np.unique(sums.is_repeat).astype(int):
        is_member = sums.is_repeat == is_repeat
        base_rate = np.average(batch_rates, weights=batch_units * is_member)
        intercept = logit(base_rate) + logit(pooled_rate) - logit(fitted_rate)
        # The residual is relative to the fitted rate, so that the result stays positive.
        factors = 1 + residuals[is_repeat] * divide_or_default(
            is_member @ units, is_member @ (units * fitted), 0.0
        )
        offer_rates = factors * expit(intercept + fit.offer_effects + mean_shift)
        components[is_repeat] = sums.mix[is_repeat] * offer_rates.clip(1e-15, 1)
    means = components.sum(axis=0).clip(1e-15, 1 - 1e-15)
    return MeanEstimate(
        random_effects=fit,
        means=means,
        components=components,
        mean_derivatives=means * (1 - means),
        unit_variances=dispersion * means * (1 - means),
        intercept_sd=(units.sum() * pooled_rate * (1 - pooled_rate) / dispersion + 0.5) ** -0.5,
    )


def _estimate_interactions(
    is_repeat: BoolArray, units: FloatArray, residuals: FloatArray, unit_variances: FloatArray
) -> FloatArray:
    """Return the mean residual by (is_repeat, offer), shrunk to 0 unless an offer's two differ.

    Args:
        is_repeat: By stratum.
        units: By (stratum, offer), as are the next two.
        residuals: The observed totals minus the fitted ones.
        unit_variances: Of one trial's outcome.
    """
    membership = np.array([~is_repeat, is_repeat], float)
    trial_counts = membership @ units
    means = divide_or_default(membership @ residuals, trial_counts, 0.0)
    variances = divide_or_default(membership @ (units * unit_variances), trial_counts**2, np.inf)
    noise_shares = divide_or_default(variances.sum(axis=0), (means[1] - means[0]) ** 2, np.inf)
    return np.asarray(means * np.maximum(1 - _MIN_INTERACTION_Z_SCORE**2 * noise_shares, 0))


def _compute_rate_skew_correction(rates: MeanEstimate, target_rates: FloatArray) -> FloatArray:
    """Return the SD factors that give each Gaussian the posterior's tail at `target_rates`.

    A rate's posterior is right-skewed. Without the correction, offers with few units are dropped
    too early, and among 20 offers the selected one's probability of being best is about 7
    percentage points too high.
    """
    sds = np.sqrt(rates.random_effects.variances)
    max_distance = np.minimum(_MAX_TARGET_Z_SCORE * sds, 5)
    target_log_odds = logit(np.clip(target_rates, 0, 1))
    distance = np.clip(target_log_odds - logit(rates.means), 0.01 * sds, max_distance)
    # The log posterior's decrease over `distance` has a likelihood term and a prior term.
    log_normalizer = np.log1p(rates.means * np.expm1(distance))
    data_weight = rates.random_effects.loadings.sum(axis=0)
    log_density_drop = (
        data_weight * (log_normalizer - rates.means * distance) / rates.mean_derivatives
        + (1 - data_weight) * distance**2 / 2
    )
    scaled_rate_increase = np.expm1(distance) * np.exp(-log_normalizer)
    z_scores = np.sqrt(2 * np.maximum(log_density_drop, 0.1 * distance**2))
    return np.asarray(scaled_rate_increase / z_scores)


def _estimate_amounts(
    stratified: StratifiedSums, prior: Prior | None, unit_variance: float | None
) -> MeanEstimate:
    """Fit a linear model, in which a batch effect adds to every offer's mean."""
    has_units = stratified.moments.units.any(axis=1)
    sums, is_repeat = stratified.moments[has_units], stratified.is_repeat[has_units]
    batch_units = sums.units.sum(axis=1)
    batch_means = sums.total.sum(axis=1) / batch_units
    totals = sums.sum().sum()
    total_variance = float(totals.variance_of_mean * totals.units)
    if total_variance == 0:
        total_variance = float(totals.mean**2) if totals.mean**2 > 0 else 1.0
    offer_variances, batch_factors = _estimate_unit_variances(sums, total_variance)
    if unit_variance:
        offer_variances = np.full(len(offer_variances), unit_variance)
        batch_factors = np.ones(1)
    offer_variances = offer_variances * stratified.design_effect
    rate = (totals.conversions + 1) / (totals.units + 1)
    fit = RandomEffectsFit.from_table(
        sums.mean - batch_means[:, None],
        sums.units / (offer_variances * batch_factors),
        prior.sd if prior else _DEFAULT_RELATIVE_SD * float(np.sqrt(total_variance * rate)),
        has_prior=prior is not None,
        ridge_precision=1e-6 / total_variance,
        extra_variances=np.zeros(len(offer_variances)),
    )
    intercepts = batch_means + fit.batch_effects
    residuals = _estimate_interactions(
        is_repeat,
        sums.units,
        sums.total - sums.units * (intercepts[:, None] + fit.offer_effects),
        offer_variances * batch_factors,
    )
    mix = stratified.mix * np.isin([False, True], is_repeat)[:, None]
    components = mix / mix.sum(axis=0)
    for index in np.unique(is_repeat).astype(int):
        intercept = np.average(intercepts, weights=batch_units * (is_repeat == index))
        components[index] *= intercept + fit.offer_effects + residuals[index]
    means = components.sum(axis=0)
    return MeanEstimate(
        random_effects=fit,
        means=means,
        components=components,
        mean_derivatives=np.ones(len(means)),
        unit_variances=offer_variances,
        intercept_sd=(stratified.design_effect * total_variance / batch_units.sum()) ** 0.5,
    )


def _estimate_unit_variances(sums: Moments, total_variance: float) -> tuple[FloatArray, FloatArray]:
    """Return one unit's variance as a product: a variance per offer, and a factor per batch."""
    squared_errors = np.maximum(sums.sum_of_squares - sums.total * sums.mean, 0)
    degrees_of_freedom = np.maximum(sums.units - 1, 0)
    # Cells with one unit or a constant amount show no variance, so `total_variance` adds a floor.
    pooled = (squared_errors.sum() + total_variance) / (degrees_of_freedom.sum() + 1)

    def shrink_variances(axis: int) -> FloatArray:
        degrees = degrees_of_freedom.sum(axis=axis)
        variances = squared_errors.sum(axis=axis) / np.maximum(degrees, 1)
        weights = np.minimum(sums.conversions.sum(axis=axis), degrees)
        weighted_sums = weights * variances + _POOLED_VARIANCE_WEIGHT * pooled
        return np.asarray(weighted_sums / (weights + _POOLED_VARIANCE_WEIGHT))

    return shrink_variances(axis=0), shrink_variances(axis=1)[:, None] / pooled
