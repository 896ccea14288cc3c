"""Evaluation of guardrails on the ledger, at a bounded share of the modeler's time."""

import time
from typing import NamedTuple

from leafwise.experiment import Experiment
from leafwise.policy.guardrails import evaluate_guardrails, suspend_violating_offers
from leafwise_services.ledger import Ledger, LedgerSnapshot

_IDLE_TIME_RATIO = 10  # of the delay before a check to the duration of the previous one


def apply_guardrails(snapshot: LedgerSnapshot, experiment: Experiment, as_of: float) -> Experiment:
    """Return `experiment` with the offers suspended that violate a guardrail at `as_of`."""
    counts_by_goal = {
        guardrail.goal: snapshot.query_trials(experiment, as_of, guardrail.goal).to_counts()
        for guardrail in experiment.guardrails
    }
    return suspend_violating_offers(experiment, evaluate_guardrails(experiment, counts_by_goal))


class _Check(NamedTuple):
    """What the latest check without a new violation covered."""

    offsets: object
    next_maturity_time: float
    cooldown_until: float  # monotonic


class GuardrailMonitor:
    """Skips a check if no event has arrived and no trial has matured. Not thread-safe."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._checks: dict[str, _Check] = {}

    def is_check_due(self, name: str, as_of: float) -> bool:
        if (check := self._checks.get(name)) is None:
            return True
        has_changed = check.offsets != self._ledger.offsets or as_of >= check.next_maturity_time
        return has_changed and time.monotonic() >= check.cooldown_until

    def check_guardrails(self, experiment: Experiment, as_of: float) -> Experiment:
        """Return the result of `apply_guardrails`. A violation stays due until it is published."""
        start_time = time.monotonic()
        with self._ledger.open_snapshot() as snapshot:
            checked = apply_guardrails(snapshot, experiment, as_of)
            next_maturity_time = snapshot.get_next_maturity_time(experiment, as_of)
        if checked == experiment:
            end_time = time.monotonic()
            cooldown_until = end_time + _IDLE_TIME_RATIO * (end_time - start_time)
            self._checks[experiment.name] = _Check(
                snapshot.offsets, next_maturity_time, cooldown_until
            )
        return checked
