"""The validation of constraints between the fields of a spec."""

from leafwise.core import limits
from leafwise.core.errors import BadInput, suggest_closest_name
from leafwise.core.fields import normalize_name, reject_duplicates
from leafwise.experiment.partial_spec import (
    COLUMN_ROLES,
    DEPENDENT_FIELDS,
    TIME_COLUMN_ROLES,
    PartialSpec,
)


def validate_consistency(spec: PartialSpec) -> None:
    """Raise `ValueError`, naming a field, if the fields of `spec` contradict each other."""
    _validate_dependent_fields(spec)
    _validate_objective(spec)
    _validate_cart_settings(spec)
    _validate_shares(spec)
    _validate_references(spec)


def validate_guardrails(spec: PartialSpec) -> None:
    """Raise `ValueError` if a guardrail's goal cannot join `secondary_goals`."""
    column_names = {*COLUMN_ROLES, *(covariate.name for covariate in spec.covariates)}
    for index, guardrail in enumerate(spec.guardrails):
        field = f"guardrails[{index}].goal"
        if normalize_name(guardrail.goal) == normalize_name(spec.goal):
            raise ValueError(
                f"{field}: {guardrail.goal!r} is the experiment's `goal`, which is maximized; "
                "name an event to limit, such as unsubscribe"
            )
        if guardrail.goal in column_names:
            raise ValueError(f"{field}: {guardrail.goal!r} is already the name of a column")
    goals = [*spec.secondary_goals, *(guardrail.goal for guardrail in spec.guardrails)]
    if (goal_count := len(set(map(normalize_name, goals)))) > limits.MAX_SECONDARY_GOALS:
        raise ValueError(
            f"guardrails: with `secondary_goals`, name at most {limits.MAX_SECONDARY_GOALS} goals, "
            f"not {goal_count}"
        )


def _validate_dependent_fields(spec: PartialSpec) -> None:
    for (selector, required_value), fields in DEPENDENT_FIELDS.items():
        actual_value = getattr(spec, selector)
        if actual_value == required_value:
            continue
        for field in fields:
            if getattr(spec, field) != type(spec).model_fields[field].default:
                raise ValueError(
                    f"{field}: is a setting of `{selector}: {required_value}`, and this "
                    f"experiment's {selector} is `{actual_value}`; remove it, or change "
                    f"`{selector}`"
                )


def _validate_objective(spec: PartialSpec) -> None:
    min_count = 2 if spec.is_best_offer else 1
    max_count = limits.MAX_BEST_OFFER_CANDIDATES if spec.is_best_offer else limits.MAX_OFFERS
    if not min_count <= len(spec.offers) <= max_count:
        raise ValueError(
            f"offers: list {min_count} to {max_count:,} offers, not {len(spec.offers):,}, "
            f"under `objective: {spec.objective}`"
        )
    if spec.is_best_offer and not 1 <= (spec.batches.count or 0) <= limits.MAX_BEST_OFFER_BATCHES:
        raise ValueError(
            "batches.count: `objective: best_offer` needs a fixed horizon; give a count of 1 to "
            f"{limits.MAX_BEST_OFFER_BATCHES}, as in `batches: {{size: 10000, count: 5}}`"
        )
    if spec.prior and not spec.uses_amounts:
        mean, sd = spec.prior.mean, spec.prior.sd
        if not (0 < mean < 1 and sd <= 10 * mean * (1 - mean)):
            raise ValueError(
                "prior: is on the conversion rate, so `mean` must lie between 0 and 1 and `sd` "
                "be at most 10 × mean × (1 − mean), as in {mean: 0.02, sd: 0.005}, "
                f"not {{mean: {mean:g}, sd: {sd:g}}}; or set `outcome: value`"
            )


def _validate_cart_settings(spec: PartialSpec) -> None:
    if spec.model != "cart":
        return
    for index, covariate in enumerate(spec.covariates):
        if not covariate.ordered and len(covariate.levels) > limits.MAX_CART_LEVELS:
            raise ValueError(
                f"covariates[{index}].levels: `model: cart` takes at most {limits.MAX_CART_LEVELS} "
                f"unordered levels and {covariate.name!r} has {len(covariate.levels)}; "
                "merge them with `groups`, set `ordered: true`, or use `model: bayes`"
            )
    class_count = len(spec.offers) + 1
    if spec.loss is not None:
        if len(spec.loss) != class_count or any(len(row) != class_count for row in spec.loss):
            raise ValueError(
                f"loss: must be {class_count} × {class_count}: no offer, then offers by value"
            )
        if any(row[index] for index, row in enumerate(spec.loss)):
            raise ValueError("loss: a correct prediction has no loss; put 0 on the diagonal")


def _validate_references(spec: PartialSpec) -> None:
    for index, contrast in enumerate(spec.contrasts):
        try:
            if spec.get_offer_index(contrast.offer) == spec.get_offer_index(contrast.baseline):
                raise BadInput("name two different offers")
        except BadInput as error:
            raise ValueError(f"contrasts[{index}]: {error}") from None
    column_names = [*COLUMN_ROLES, *(covariate.name for covariate in spec.covariates)]
    reject_duplicates("goal", [spec.goal, *spec.secondary_goals])
    if collisions := set(column_names) & set(spec.secondary_goals):
        raise ValueError(f"secondary_goals: {min(collisions)!r} is already the name of a column")
    column_names += [*spec.secondary_goals, *TIME_COLUMN_ROLES]
    for role in spec.columns:
        if role not in column_names:
            raise ValueError(
                f"columns: unknown field {role!r}: {suggest_closest_name(role, column_names)}"
            )


def _validate_shares(spec: PartialSpec) -> None:
    if not spec.active_offer_indices:
        states = "retired" if all(o.retired for o in spec.offers) else "retired or suspended"
        raise ValueError(f"offers: all are {states}; keep one, or stop the experiment")
    # A suspension must not invalidate a spec, so the policy adapts the limits to it.
    offers = tuple(offer.model_copy(update={"suspended": False}) for offer in spec.offers)
    spec = spec.model_copy(update={"offers": offers})
    exploration_floors = [spec.gamma * share for share in spec.exploration_shares]
    for index in spec.active_offer_indices:
        max_share = spec.offers[index].max_share
        if max_share < exploration_floors[index] - 1e-12 or max_share == 0:
            raise ValueError(
                f"offers[{index}].max_share: {max_share:g} is below the offer's part of `gamma`, "
                f"{exploration_floors[index]:.4g}, or is 0; raise it, or lower `gamma` or the "
                "offer's `weight`, or mark the offer `retired`"
            )
    min_shares, max_shares = zip(*(offer.share_range for offer in spec.offers), strict=True)
    min_total = sum(map(max, min_shares, exploration_floors, strict=True))
    if min_total > 1 + 1e-9:
        raise ValueError(
            "offers: the `min_share`s, with the others' parts of `gamma`, exceed 1: "
            f"their sum is {min_total:g}"
        )
    if spec.always_assigns_offer and sum(max_shares) < 1 - 1e-9:
        raise ValueError(
            "offers: every unit gets an offer here, so the `max_share`s must reach 1, "
            f"but their sum is {sum(max_shares):g}"
        )
