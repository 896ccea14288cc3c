"""Detection of policy records that were written while a modeler's clock was ahead."""

from math import inf

from leafwise.experiment.sections import parse_duration
from leafwise_services.contracts.policy_records import PolicyVersion
from leafwise_services.ledger import LedgerSnapshot
from leafwise_services.ledger.trial_queries import MAX_CLOCK_SKEW_SECONDS

_MIN_CORRECTION_INTERVAL_SECONDS = 3600.0


class ClockMonitor:
    """Decides when a record with future timestamps is corrected."""

    def __init__(self) -> None:
        self._max_own_time = -inf
        self._corrected_at: dict[str, float] = {}

    def observe_time(self, now: float) -> None:
        self._max_own_time = max(self._max_own_time, now)

    def needs_correction(self, current: PolicyVersion, now: float) -> bool:
        """Return True if `current` is dated after `now`, and a correction is allowed.

        A replica whose clock stays ahead finds each corrected batch overdue, and closes it. So a
        timestamp that this process's clock never reached is corrected at a limited rate.
        """
        timestamp = _get_latest_timestamp(current)
        if timestamp <= now + MAX_CLOCK_SKEW_SECONDS:
            return False
        if timestamp <= self._max_own_time + MAX_CLOCK_SKEW_SECONDS:
            return True
        every = current.experiment.batches.every
        interval = max(parse_duration(every) if every else 0.0, _MIN_CORRECTION_INTERVAL_SECONDS)
        return abs(now - self._corrected_at.get(current.record.experiment, -inf)) >= interval

    def record_correction(self, name: str, now: float) -> None:
        self._corrected_at[name] = now


def is_clock_behind(snapshot: LedgerSnapshot, current: PolicyVersion, now: float) -> bool:
    """Return True if the experiment's history shows that `now` is wrong, and not `current`.

    A clock that jumped ahead leaves a gap: nothing is dated shortly after the true time.
    """
    name, start = current.record.experiment, now + MAX_CLOCK_SKEW_SECONDS
    created_at = PolicyVersion.from_bytes(snapshot.get_policy_record(name, 0)).record.time
    midpoint = (now + _get_latest_timestamp(current)) / 2
    return created_at > start or snapshot.has_decisions_between(name, start, midpoint)


def _get_latest_timestamp(current: PolicyVersion) -> float:
    return max(current.record.time, current.record.opened_at, current.record.training_cutoff.as_of)
