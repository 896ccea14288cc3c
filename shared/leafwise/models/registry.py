"""The `Model` protocol, and the models that a spec can select.

To add a model, implement `Model` in the `__init__.py` of a new package, list it in `MODELS`, and
add its name and settings to the spec (`ModelName` and `DEPENDENT_FIELDS`).
"""

from dataclasses import replace
from typing import Protocol

import msgspec
import numpy as np

from leafwise.data.amounts import cap_amounts
from leafwise.data.counts import Counts
from leafwise.experiment import Experiment
from leafwise.models.bayes import BayesModel
from leafwise.models.best_offer import BestOfferModel
from leafwise.models.cart import CartModel
from leafwise.segmentation.segments import Segment, Segmentation


class Model(Protocol):
    """A method of fitting a `Segmentation` to `Counts`. Importing one must not import numba.

    Attributes:
        supports_downsampling: Whether `fit` corrects for a `downsampling_factor` above 1.
        handles_drift: Whether `fit` allows for a base rate that differs between batches.
        lazy_module: The module that `fit` imports on first use. Services import it at startup.
    """

    supports_downsampling: bool
    handles_drift: bool
    lazy_module: str

    def get_fold_count(self, experiment: Experiment) -> int | None:
        """Return the number of folds that `fit` needs in `Counts.fold`; None if it uses none."""

    def fit(self, experiment: Experiment, counts: Counts, downsampling_factor: int) -> Segmentation:
        """Fit `counts`, which has at least one exposed unit. See `fit_model`."""


MODELS: dict[str, Model] = {
    "bayes": BayesModel(),
    "cart": CartModel(),
    "best_offer": BestOfferModel(),
}


def get_model(experiment: Experiment) -> Model:
    """Return the model that the spec's `objective` and `model` select."""
    return MODELS["best_offer" if experiment.is_best_offer else experiment.model]


def fit_model(experiment: Experiment, counts: Counts, downsampling_factor: int = 1) -> Segmentation:
    """Fit the spec's model. The result is deterministic, and the posteriors use exposed units only.

    Args:
        experiment: The spec after `resolve_auto_settings`, which selects the model.
        counts: Trials or observations. Pending ones and those that got no offer are used if the
            spec says so.
        downsampling_factor: `counts` holds every converted unit, and one in this many of the
            others. It must be 1 unless the model has `supports_downsampling`.
    """
    if not (experiment.learns_from_open_windows and counts.has_known_delays):
        counts = counts.select_mature()
    if experiment.uses_amounts:
        counts = cap_amounts(experiment, counts)
    if experiment.has_no_offer_arm and not experiment.assignment_ttl_seconds:
        # Only decisions with an offer are marked as repeats there, so an intercept for repeats
        # would compare no offer on all units with the offers on new units.
        counts = replace(counts, is_repeat=np.zeros_like(counts.is_repeat))
    # Repeat trials that are observations were resampled, as in each round of a mailing. A model
    # would otherwise credit an offer with bringing back the units that were mailed again.
    if counts.is_repeat.any() and counts.is_observation[counts.is_repeat].all():
        experiment = experiment.model_copy(update={"assignment_ttl": "0s"})
    has_offer = counts.offer != experiment.no_offer_index
    if not counts.units[counts.shown & has_offer].sum():
        return Segmentation.create_uniform_prior(experiment)
    model = get_model(experiment)
    is_measured = ~has_offer & ~np.isnan(counts.probability) & (counts.units > 0)
    if not (experiment.has_no_offer_arm and is_measured.any()):
        return model.fit(experiment, counts.filter_rows(has_offer), downsampling_factor)
    counts = replace(
        counts,
        shown=counts.shown | is_measured,
        impressions=np.where(is_measured, counts.units, counts.impressions),
    ).filter_rows(has_offer | is_measured)
    fit = model.fit(experiment.append_no_offer(), counts, downsampling_factor)
    return _detach_no_offer(fit, experiment.no_offer_index)


def _detach_no_offer(fit: Segmentation, no_offer_index: int) -> Segmentation:
    """Convert a fit of `Experiment.append_no_offer` to a fit of the spec itself."""
    segments = tuple(
        Segment(segment.rule, segment.share, segment.arms[:-1], no_offer_arm=segment.arms[-1])
        for segment in fit.segments
    )
    changes = tuple(change for change in fit.changes if change.offer != no_offer_index)
    return msgspec.structs.replace(fit, segments=segments, delays=fit.delays[:-1], changes=changes)
