"""How far the open batch has come: its trials, and the information that they have given."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from leafwise.data.counts import Counts
from leafwise.experiment import Experiment
from leafwise.models.delays import estimate_visible_shares, fit_delays
from leafwise.segmentation.segments import DelayCurve


@dataclass(frozen=True)
class BatchProgress:
    """The open batch's trials, including units that got no offer."""

    unit_count: int
    mature_count: int
    newly_mature_count: int  # of any batch, since the last fit
    earlier_pending_count: int  # trials of closed batches
    first_unit_at: float | None
    delays: tuple[DelayCurve, ...] = ()  # only for a projection, and where they are known

    def add_imports(self, unit_count: int, new_count: int) -> BatchProgress:
        """Add the open batch's imported trials, and those imported since the last fit."""
        return replace(
            self,
            unit_count=self.unit_count + unit_count,
            mature_count=self.mature_count + unit_count,
            newly_mature_count=self.newly_mature_count + new_count,
        )


class BatchCounts(NamedTuple):
    """The fields of `BatchProgress` with the same names."""

    unit_count: int
    mature_count: int


def compute_batch_information(experiment: Experiment, trials: Counts, batch: int) -> float:
    """Count each trial of `batch` as the share of its conversions that is visible."""
    shares = estimate_visible_shares(experiment, trials)
    return float(trials.units @ (shares * (trials.batch == batch)))


def compute_information_gain(experiment: Experiment, trials: Counts, earlier: Counts) -> float:
    """Return the growth in the sum of all visible shares, from `earlier` to `trials`.

    Both use the delays of `trials`, so that a change of the estimate is no gain.
    """
    queried_rows = Counts(
        covariates=earlier.covariates,
        offer=earlier.offer,
        age=earlier.age,
        units=np.zeros(len(earlier.units)),
        conversions=np.zeros(len(earlier.units)),
    )
    shares = estimate_visible_shares(experiment, Counts.concatenate([trials, queried_rows]))
    return float(np.append(trials.units, -earlier.units) @ shares)


def estimate_delay_curves(experiment: Experiment, trials: Counts) -> tuple[DelayCurve, ...]:
    """Return each offer's delay curve, or none before the first conversion."""
    fit = fit_delays(experiment, trials.filter_rows(trials.offer != experiment.no_offer_index))
    return fit.curves if fit else ()
