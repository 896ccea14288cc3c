"""The guardrails of a spec, and the record of a violation."""

from pydantic import field_validator

from leafwise.core.fields import Label, StrictModel, normalize_name


class Violation(StrictModel):
    """An offer's rate of `goal` minus that of `baseline`, when the offer was suspended."""

    goal: Label
    baseline: Label
    max_increase: float
    difference: float
    low: float
    high: float

    def describe(self) -> str:
        return (
            f"it violates the guardrail on {self.goal!r}: its rate exceeds that of "
            f"{self.baseline!r} by {self.difference:.3g} (anytime-valid interval {self.low:.3g} "
            f"to {self.high:.3g}), and max_increase is {self.max_increase:g}"
        )


class Guardrail(StrictModel):
    """How far an offer's rate of `goal` may exceed that of the control, or else the first offer."""

    goal: Label
    max_increase: float = 0.0

    @field_validator("max_increase", mode="before")
    @classmethod
    def _reject_percent_sign(cls, max_increase: object) -> object:
        if isinstance(max_increase, str) and "%" in max_increase:
            raise ValueError(_describe_invalid_increase(repr(max_increase)))
        return max_increase

    @field_validator("max_increase")
    @classmethod
    def _validate_max_increase(cls, max_increase: float) -> float:
        if not 0 <= max_increase < 1:
            raise ValueError(_describe_invalid_increase(f"{max_increase:g}"))
        return max_increase

    def is_violated_by(self, violation: Violation) -> bool:
        """Return whether `violation` is of this goal, and still above `max_increase`."""
        is_same_goal = normalize_name(violation.goal) == normalize_name(self.goal)
        return is_same_goal and violation.low > self.max_increase


def _describe_invalid_increase(text: str) -> str:
    return (
        f"must be a difference of rates, at least 0 and below 1, not {text}; "
        "write 0.002 to allow a rise from 1% to 1.2%"
    )
