"""The experiment spec: offers, covariates, the conversion goal and the allocation settings."""

from leafwise.experiment import pickled_names  # noqa: F401 (registers module aliases)
from leafwise.experiment.covariates import Covariate, CovariateValue
from leafwise.experiment.partial_spec import PartialSpec
from leafwise.experiment.sections import BatchSchedule, Contrast, Offer, TreeSettings
from leafwise.experiment.spec import Experiment

__all__ = [
    "BatchSchedule",
    "Contrast",
    "Covariate",
    "CovariateValue",
    "Experiment",
    "Offer",
    "PartialSpec",
    "TreeSettings",
]
