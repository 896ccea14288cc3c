"""The chart of the offers' delay curves, on a logarithmic axis of trial age."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import log
from typing import NamedTuple

import numpy as np

from leafwise.experiment.sections import parse_duration
from leafwise.reporting.schemas import DelaySummary

_TICK_LABELS = ("1s", "10s", "1m", "10m", "1h", "6h", "1d", "7d", "30d")
_MIN_TICK_SPACING = 15  # in percent of the axis, so that labels do not overlap on a phone
_MIN_IMMEDIATE_SHARE = 0.95  # of the conversions, at a curve's first age


class AgeTick(NamedTuple):
    label: str
    age: float  # in seconds


@dataclass(frozen=True)
class DelayView:
    """`delays` is not empty, and its curves have the same ages. `window` is the spec's."""

    delays: Sequence[DelaySummary]
    window: str

    @property
    def is_immediate(self) -> bool:
        return all(delay.visible_shares[0] >= _MIN_IMMEDIATE_SHARE for delay in self.delays)

    @property
    def pending_count(self) -> float:
        return sum(delay.pending_trials for delay in self.delays)

    @property
    def ticks(self) -> list[AgeTick]:
        """Round durations within the curves' ages, in ascending order, ending with `window`."""
        ticks = [AgeTick(self.window, parse_duration(self.window))]
        for label in reversed(_TICK_LABELS):
            age = parse_duration(label)
            if 0 <= self.get_position(age) <= self.get_position(ticks[0].age) - _MIN_TICK_SPACING:
                ticks.insert(0, AgeTick(label, age))
        return ticks

    def get_position(self, age: float) -> float:
        """Return the position of `age` seconds, in percent of the axis."""
        first, *_, last = self.delays[0].ages
        return round(100 * log(age / first) / log(last / first), 2)

    def interpolate_share(self, delay: DelaySummary, age: float) -> float:
        """Return the height of the curve of `delay` at `age` seconds."""
        return float(np.interp(log(age), np.log(delay.ages), delay.visible_shares))
