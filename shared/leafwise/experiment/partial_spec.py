"""The fields of a spec, and the validation of each field by itself."""

from collections.abc import Mapping
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, ValidationError, field_validator

from leafwise.core import limits
from leafwise.core.errors import BadInput, suggest_closest_name
from leafwise.core.fields import (
    Cost,
    Label,
    StrictModel,
    format_validation_error,
    normalize_name,
    reject_duplicates,
)
from leafwise.experiment import loader
from leafwise.experiment.covariates import Covariate
from leafwise.experiment.guardrails import Guardrail
from leafwise.experiment.network_weights import Network
from leafwise.experiment.sections import (
    AssignmentTtl,
    BatchSchedule,
    Budget,
    Contrast,
    Duration,
    Offer,
    Prior,
    StoppingRule,
    TreeSettings,
    ValueCap,
    get_default_assignment_ttl,
)

COLUMN_ROLES = (
    *("offer", "converted", "impressions", "conversions"),
    *("unit_id", "batch", "randomized", "probability", "value", "spend"),
    *("was_shown", "was_restricted", "ad_set_name", "reporting_starts", "reporting_ends", "reach"),
)
# A covariate may have one of these names, and then keeps the column of that name.
TIME_COLUMN_ROLES = ("decided_at", "converted_at")

ModelName = Literal["bayes", "cart"]
DesignName = Literal[
    "q_myopic", "policy_gradient", "dts", "thompson", "top_two", "elimination", "uniform"
]

DEFAULT_GAMMA_BY_OBJECTIVE = {"profit": 0.2, "best_offer": 0.0}

# Maps (selector field, value) to the settings that apply only if the selector has that value.
DEPENDENT_FIELDS = {
    ("objective", "profit"): ("model", "spread", "half_life", "loss", "tree"),
    ("objective", "best_offer"): ("design", "prior", "s2", "network"),
    ("model", "bayes"): ("spread", "half_life"),
    ("model", "cart"): ("loss", "tree"),
    ("design", "policy_gradient"): ("network",),
}


class PartialSpec(StrictModel):
    """The fields that a document states, which `Experiment` describes.

    Constraints between fields are not checked, because an edit inherits some of the fields that it
    omits from the stored spec.
    """

    name: Label
    goal: Label
    offers: tuple[Offer, ...]
    cost: Cost = 0.0
    covariates: tuple[Covariate, ...] = ()
    gamma: Annotated[float, Field(ge=0, le=1)] = DEFAULT_GAMMA_BY_OBJECTIVE["profit"]
    batches: BatchSchedule = BatchSchedule()
    window: Duration = "1d"
    assignment_ttl: AssignmentTtl = Field(default_factory=get_default_assignment_ttl)
    objective: Literal["profit", "best_offer"] = "profit"
    model: ModelName = "bayes"
    spread: Annotated[float, Field(ge=0, le=1)] | None = None
    half_life: Annotated[float, Field(gt=0)] | None = None
    loss: tuple[tuple[Cost, ...], ...] | None = None
    tree: TreeSettings = TreeSettings()
    design: DesignName = "q_myopic"
    outcome: Literal["conversion", "value"] | None = None
    value_cap: ValueCap | None = None
    open_windows: Literal["learn", "wait"] = "learn"
    measure_no_offer: bool | None = None
    prior: Prior | None = None
    s2: Annotated[float, Field(ge=1e-12, le=1e24)] | None = None
    network: Network | None = None
    contrasts: tuple[Contrast, ...] = ()
    secondary_goals: Annotated[tuple[Label, ...], Field(max_length=limits.MAX_SECONDARY_GOALS)] = ()
    guardrails: tuple[Guardrail, ...] = ()
    stop: StoppingRule | None = None
    budget: Budget | None = None
    columns: dict[str, Label] = Field(default_factory=dict)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Load a spec from the YAML or JSON file at `path`.

        Raises:
            BadInput: The file is unreadable or invalid. The message names `path` and the field.
        """
        directory = Path(path).parent
        return loader.load_document(path, lambda text: cls.parse(text, base_directory=directory))

    @classmethod
    def parse(
        cls, text: bytes, name: str | None = None, base_directory: Path | None = None
    ) -> Self:
        """Parse and validate a spec, or raise `BadInput`.

        Args:
            text: A YAML or JSON document.
            name: The experiment's name, if `text` has none.
            base_directory: The directory that a `network` path is relative to. If None, such a
                path is rejected, so that a spec from a request cannot read a local file.
        """
        data = loader.parse_document(text)
        if not isinstance(data, dict):
            raise BadInput("a spec is a set of fields, with at least `name`, `goal` and `offers`")
        if base_directory and isinstance(data.get("network"), str):
            data["network"] = Network.load(base_directory / data["network"])
        return cls.from_dict(data if name is None else {"name": name} | data)

    @classmethod
    def from_dict(cls, fields: Mapping[str, object]) -> Self:
        """Validate `fields` as `model_validate` does, but raise `BadInput` if they are invalid."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise BadInput(format_validation_error(error)) from None

    @field_validator("name")
    @classmethod
    def _validate_name(cls, name: str) -> str:
        if "/" in name or name in (".", ".."):
            raise ValueError("is part of a URL, so it cannot contain `/` or be `.` or `..`")
        return name

    @field_validator("offers")
    @classmethod
    def _validate_offers(cls, offers: tuple[Offer, ...]) -> tuple[Offer, ...]:
        reject_duplicates("offer", (offer.name for offer in offers))
        if sum(offer.control for offer in offers) > 1:
            raise ValueError("only one offer can be the `control`")
        return offers

    @field_validator("covariates")
    @classmethod
    def _validate_covariates(cls, covariates: tuple[Covariate, ...]) -> tuple[Covariate, ...]:
        if len(covariates) > limits.MAX_COVARIATES:
            raise ValueError(f"list at most {limits.MAX_COVARIATES}, not {len(covariates)}")
        reject_duplicates("covariate", (covariate.name for covariate in covariates))
        combination_count = prod(
            len(covariate.levels) for covariate in covariates if covariate.targeted_only
        )
        if combination_count > limits.MAX_TARGETED_COMBINATIONS:
            raise ValueError(
                f"the `targeted_only` levels have {combination_count:,} combinations, more than "
                f"{limits.MAX_TARGETED_COMBINATIONS} ad sets for each offer; list fewer levels"
            )
        for covariate in covariates:
            if covariate.name in COLUMN_ROLES:
                raise ValueError(
                    f"{covariate.name!r} is a reserved role in `columns`; rename the covariate, "
                    f"for example to past_{covariate.name}"
                )
        return covariates

    @field_validator("guardrails")
    @classmethod
    def _validate_guardrails(cls, guardrails: tuple[Guardrail, ...]) -> tuple[Guardrail, ...]:
        goals = [normalize_name(guardrail.goal) for guardrail in guardrails]
        for index, goal in enumerate(goals):
            if goal in goals[:index]:
                raise ValueError(
                    f"the goal {guardrails[index].goal!r} is listed twice; keep one `max_increase`"
                )
        return guardrails

    @property
    def is_best_offer(self) -> bool:
        return self.objective == "best_offer"

    @property
    def always_assigns_offer(self) -> bool:
        """Whether no offer is never a choice of the policy."""
        return self.is_best_offer or self.control_index is not None

    @property
    def offer_names(self) -> list[str]:
        return [offer.name for offer in self.offers]

    @property
    def exploration_shares(self) -> list[float]:
        """Each offer's share of the uniform exploration sample. No offer has the remainder."""
        weights = [offer.weight if offer.is_active else 0.0 for offer in self.offers]
        total = sum(weights) / (1 - self.no_offer_exploration_share)
        return [weight / total for weight in weights]

    @property
    def no_offer_exploration_share(self) -> float:
        """No offer's share of the uniform exploration sample: that of an average offer, or 0."""
        return 1 / (len(self.active_offer_indices) + 1) if self.has_no_offer_arm else 0.0

    @property
    def can_measure_no_offer(self) -> bool:
        """Whether no offer is a choice of the policy, with a value that the spec does not fix."""
        return not self.always_assigns_offer and self.loss is None

    @property
    def has_no_offer_arm(self) -> bool:
        """Whether no offer is explored and modeled like a control offer."""
        return bool(self.measure_no_offer) and self.can_measure_no_offer

    @property
    def uses_amounts(self) -> bool:
        """Whether a conversion earns `margin` × its amount, instead of the offer's value."""
        return self.outcome == "value"

    @property
    def learns_from_open_windows(self) -> bool:
        """Whether a fit uses pending trials too."""
        return self.open_windows == "learn" and self.model != "cart"

    @property
    def active_offer_indices(self) -> list[int]:
        """The indices of the offers that are neither retired nor suspended."""
        return [index for index, offer in enumerate(self.offers) if offer.is_active]

    @property
    def control_index(self) -> int | None:
        """The index of the control offer, which replaces no offer; None if there is none."""
        return next((index for index, offer in enumerate(self.offers) if offer.control), None)

    def supports_setting(self, field: str) -> bool:
        """Return whether `field` has an effect under this spec's objective, model and design."""
        return all(
            getattr(self, selector) == required_value
            for (selector, required_value), fields in DEPENDENT_FIELDS.items()
            if field in fields
        )

    @cached_property
    def offer_index_by_name(self) -> dict[str, int]:
        """Each offer's index, keyed by `normalize_name` of its name."""
        return {normalize_name(offer.name): index for index, offer in enumerate(self.offers)}

    def get_offer_index(self, name: str) -> int:
        """Return the index of offer `name`, ignoring case and outer spaces, or raise `BadInput`."""
        if (index := self.offer_index_by_name.get(normalize_name(name))) is not None:
            return index
        raise BadInput(
            f"{self.name} has no offer {name!r}; {suggest_closest_name(name, self.offer_names)}"
        )
