"""The settings that a spec may leave to the data."""

import numpy as np

from leafwise.data.counts import Counts
from leafwise.experiment import Experiment


def resolve_auto_settings(experiment: Experiment, trials: Counts) -> Experiment:
    """Return `experiment` with `outcome` and `measure_no_offer` set, where `trials` decide them.

    Args:
        experiment: The spec. A field that it states never changes.
        trials: All trials so far, including those that got no offer.
    """
    settings: dict[str, object] = {}
    is_converted = trials.conversions > 0
    if experiment.outcome is None and is_converted.any():
        settings["outcome"] = _select_outcome(experiment, trials.filter_rows(is_converted))
    if (
        experiment.measure_no_offer is None
        and experiment.can_measure_no_offer
        and (trials.offer[is_converted] == experiment.no_offer_index).any()
    ):
        settings["measure_no_offer"] = True
    return experiment.model_copy(update=settings) if settings else experiment


def _select_outcome(experiment: Experiment, converted: Counts) -> str:
    """Decide from the first batch with conversions, so that later files do not change it."""
    # Unless the spec says otherwise, `prior`, `s2` and `loss` are on the scale of conversions.
    has_fixed_scale = experiment.prior or experiment.s2 or experiment.loss
    if has_fixed_scale or any(offer.has_value for offer in experiment.offers):
        return "conversion"
    first = converted.filter_rows(converted.batch == converted.batch.min())
    # Some trackers and exports write 0 for a conversion that has no amount.
    valued_count = np.sum(first.valued_conversions, where=first.value != 0)
    return "value" if valued_count > first.conversions.sum() / 2 else "conversion"
