"""The module and class names inside an `Experiment` that 0.1.0 pickled."""

import sys

from leafwise.experiment import covariates, network_weights
from leafwise.experiment.sections import BatchSchedule as Batches
from leafwise.experiment.sections import Budget, Contrast, Offer, Prior, TreeSettings
from leafwise.experiment.sections import StoppingRule as Stop

__all__ = ["Batches", "Budget", "Contrast", "Offer", "Prior", "Stop", "TreeSettings"]

sys.modules["leafwise.experiment.covariate"] = covariates
sys.modules["leafwise.experiment.network"] = network_weights
sys.modules["leafwise.experiment.parts"] = sys.modules[__name__]
