"""`Experiment`: a complete and consistent spec, and the values that derive from it."""

from typing import Any, Self

from pydantic import model_validator
from pydantic_core import from_json

from leafwise.core.fields import normalize_name
from leafwise.experiment.partial_spec import (
    DEFAULT_GAMMA_BY_OBJECTIVE,
    DEPENDENT_FIELDS,
    ModelName,
    PartialSpec,
)
from leafwise.experiment.sections import (
    DEFAULT_BATCH_SIZE,
    Offer,
    parse_assignment_ttl,
    parse_duration,
)
from leafwise.experiment.validation import validate_consistency, validate_guardrails

# What a spec that was stored in format version 1 implies without stating it.
_VERSION_1_FIELDS = {"assignment_ttl": "forever", "open_windows": "wait"}

NO_OFFER_NAME = "(no offer)"


class Experiment(PartialSpec):
    """The immutable, validated specification of an experiment.

    Create one with `load` from a file, or with `from_dict` or `model_validate` from a mapping.
    `docs/spec.md` is the full reference.

    Attributes:
        name: The experiment's name in URLs.
        goal: The name of the conversion event to optimize.
        offers: The arms of the bandit. A string is shorthand for an offer with only a name.
        cost: The cost of one impression, where none is observed and the offer has no `cost`.
        covariates: The features of a unit that the model may segment on.
        gamma: The share of new units, after batch 0, in the uniform exploration sample.
            Defaults to 0 under `objective: best_offer`.
        batches: When the model is refitted, and when the experiment ends.
        window: The attribution window, such as `30m` or `7d`.
        assignment_ttl: How long a unit keeps its offer: a duration, `0s` or `forever`. Defaults
            to 30 days, or to `window` if that is longer.
        objective: `profit` maximizes profit during the experiment. `best_offer` identifies the
            single best offer at its end.
        model: Under `profit`, the segmentation model.
        spread: Under `bayes`, the posterior scale (temperature) of Thompson sampling.
        half_life: Under `bayes`, the number of batches in which a unit's weight halves.
        loss: Under `cart`, the loss matrix: no offer first, then offers by increasing value.
        tree: Under `cart`, the tree's hyperparameters.
        design: Under `best_offer`, the rule that divides each batch between offers.
        outcome: Whether a conversion earns its offer's value (`conversion`), or the offer's
            `margin` × its amount (`value`). If None, the first fit with conversions sets it.
        value_cap: The most that one trial's amount counts for, or `none`. If None, it is
            estimated from the data.
        open_windows: Whether fits `learn` from pending trials, or `wait` until they are mature.
        measure_no_offer: Whether no offer is an arm of the uniform exploration sample. If None, a
            fit sets it once a unit that got no offer has converted.
        prior: Under `best_offer`, the prior on each offer's mean outcome.
        s2: Under `best_offer`, the variance of one unit's outcome.
        network: Under `policy_gradient`, weights that replace the built-in network.
        contrasts: The pairs of offers to test, each `[offer, baseline]`. Defaults to all pairs.
        secondary_goals: Other events to report on, with the same `window`.
        guardrails: The limits on secondary goals, past which an offer is suspended.
        stop: The early stopping rule.
        budget: Limits on total and daily spend.
        columns: Maps a column role, covariate or secondary goal to its header in input data.

    >>> experiment = Experiment.from_dict(
    ...     {"name": "welcome", "goal": "order", "offers": ["plain", {"name": "gift", "value": 12}]}
    ... )
    >>> experiment.offer_names, experiment.conversion_values
    (['plain', 'gift'], [1.0, 12.0])
    """

    @classmethod
    def from_stored_json(cls, text: bytes | str, format_version: int) -> Self:
        """Read the output of `to_stored_json` from a record that has `format_version`."""
        implied_fields = _VERSION_1_FIELDS if format_version == 1 else {}
        return cls.model_validate(implied_fields | from_json(text))

    def to_stored_json(self) -> str:
        """Return the spec with its defaults stated, so that a later release reads the same spec."""
        return self.model_dump_json(exclude_none=True)

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """Unpickle. A pickle has no format version, so its missing fields identify version 1."""
        for field in Experiment.model_fields.keys() - state["__dict__"].keys():
            default = Experiment.model_fields[field].default
            state["__dict__"][field] = _VERSION_1_FIELDS.get(field, default)
            state["__pydantic_fields_set__"] |= {field, "outcome"}  # version 1 settled it
        super().__setstate__(state)

    @model_validator(mode="before")
    @classmethod
    def _apply_best_offer_defaults(cls, data: Any) -> Any:
        if not (isinstance(data, dict) and data.get("objective") == "best_offer"):
            return data
        batches = data.get("batches")
        if isinstance(batches, dict) and isinstance(batches.get("size"), list | tuple):
            data = data | {"batches": {"count": len(batches["size"]) or None} | batches}
        return {"gamma": DEFAULT_GAMMA_BY_OBJECTIVE["best_offer"]} | data

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        validate_guardrails(self)
        listed_goals = set(self.normalized_goals)
        goals = (guardrail.goal for guardrail in self.guardrails)
        vars(self)["secondary_goals"] += tuple(  # the model is frozen
            goal for goal in goals if normalize_name(goal) not in listed_goals
        )
        validate_consistency(self)
        return self

    @property
    def conversion_values(self) -> list[float]:
        """The value of one conversion on each offer."""
        return [offer.get_conversion_value() for offer in self.offers]

    @property
    def margins(self) -> list[float]:
        return [offer.margin for offer in self.offers]

    @property
    def no_offer(self) -> Offer:
        """No offer as a free control offer. It has no discount, so it has the best terms."""
        return Offer(
            name=NO_OFFER_NAME,
            value=max(offer.get_conversion_value(ignore_info_value=True) for offer in self.offers)
            if any(offer.has_value for offer in self.offers)
            else None,
            margin=max(self.margins),
            cost=0,
            control=True,
        )

    @property
    def impression_costs(self) -> list[float]:
        """The cost of one impression of each offer, where no cost is observed."""
        return [self.cost if offer.cost is None else offer.cost for offer in self.offers]

    @property
    def has_share_constraints(self) -> bool:
        return any(offer.min_share > 0 or offer.max_share < 1 for offer in self.offers)

    @property
    def share_ranges(self) -> list[tuple[float, float]]:
        """Each offer's `share_range`, with room for the units of the suspended offers.

        Where every unit gets an offer, the maximum of the control offer, or else those of all
        active offers, rise until they add up to 1.
        """
        ranges = [offer.share_range for offer in self.offers]
        deficit = 1 - sum(high for _, high in ranges)
        if deficit > 1e-9 and self.always_assigns_offer:
            control = self.control_index
            raised = self.active_offer_indices if control is None else [control]
            factor = 1 + deficit / sum(ranges[index][1] for index in raised)
            for index in raised:
                ranges[index] = (ranges[index][0], factor * ranges[index][1])
        return ranges

    @property
    def normalized_goals(self) -> list[str]:
        """`goal` and then `secondary_goals`, each passed through `normalize_name`."""
        return [normalize_name(goal) for goal in (self.goal, *self.secondary_goals)]

    @property
    def no_offer_index(self) -> int:
        """The offer index that represents no offer: the last column of a table by offer."""
        return len(self.offers)

    @property
    def fallback_offer_index(self) -> int:
        """`control_index`, or `no_offer_index` if the spec has no control offer."""
        control_index = self.control_index
        return self.no_offer_index if control_index is None else control_index

    @property
    def window_seconds(self) -> float:
        return parse_duration(self.window)

    @property
    def assignment_ttl_seconds(self) -> float:
        """0 if every decision is resampled, and infinite for `forever`."""
        return parse_assignment_ttl(self.assignment_ttl)

    def compute_planned_randomized_units(self) -> list[float]:
        """Return each offer's planned count of randomized units: batch 0, then `gamma` of each."""
        first_size = self.batches.get_batch_size(0) or DEFAULT_BATCH_SIZE
        unit_count = first_size + self.gamma * (self.batches.count_planned_units() - first_size)
        unit_count *= 1 - self.no_offer_exploration_share
        total_weight = sum(offer.weight for offer in self.offers)
        return [unit_count * offer.weight / total_weight for offer in self.offers]

    def append_no_offer(self) -> Self:
        """Return an unvalidated spec in which `no_offer` is the offer at `no_offer_index`."""
        spec = self.model_copy(update={"offers": (*self.offers, self.no_offer)})
        vars(spec).pop("offer_index_by_name", None)  # a cached property
        return spec

    def with_model(self, model: ModelName) -> Self:
        """Return this spec under `model`, without the settings of other models."""
        profit_fields = set(DEPENDENT_FIELDS["objective", "profit"])
        excluded = profit_fields - set(DEPENDENT_FIELDS["model", model])
        return self.from_dict(self.model_dump(exclude=excluded) | {"model": model})

    def to_best_offer(self) -> Self:
        """Return this spec under `objective: best_offer`, without the settings of `profit`."""
        if self.is_best_offer:
            return self
        excluded = {"gamma", *DEPENDENT_FIELDS["objective", "profit"]}
        return self.from_dict(self.model_dump(exclude=excluded) | {"objective": "best_offer"})
