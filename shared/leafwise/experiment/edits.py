"""Merging, validation, deferral and description of edits to a stored spec."""

from leafwise.core.errors import BadInput, ConflictError
from leafwise.core.fields import normalize_name
from leafwise.experiment.guardrails import Violation
from leafwise.experiment.partial_spec import DEFAULT_GAMMA_BY_OBJECTIVE, PartialSpec
from leafwise.experiment.sections import Offer, get_default_assignment_ttl, parse_assignment_ttl
from leafwise.experiment.spec import Experiment

_CONFLICT_REMEDY = "restore it, or start an experiment under a new name"
_AUTO_FIELDS = ("outcome", "measure_no_offer")  # a fit sets them while they are None


def resolve_spec(stated: PartialSpec, stored: Experiment | None) -> Experiment:
    """Return the spec that results from applying `stated`, or raise `BadInput`.

    Args:
        stated: The fields that the document states.
        stored: The spec that is being edited, if any. It supplies the suspensions, and an omitted
            `assignment_ttl`, `gamma`, `outcome`, `open_windows` or `measure_no_offer`. Every other
            omitted field takes its default.
    """
    # A spec that was read before a fit settled these states them as null.
    null_fields = {field for field in _AUTO_FIELDS if getattr(stated, field) is None}
    stated_fields = stated.model_dump(exclude_unset=True, exclude=null_fields)
    stated_fields["offers"] = [_inherit_suspension(o, stated, stored) for o in stated.offers]
    inherited_fields: dict[str, object] = {}
    if stored is not None:
        inherited_fields["assignment_ttl"] = _inherit_assignment_ttl(stored, stated.window)
        # One objective's default is not a choice for the other: `profit` would stop exploring.
        if stored.gamma != DEFAULT_GAMMA_BY_OBJECTIVE[stored.objective]:
            inherited_fields["gamma"] = stored.gamma
        for field in (*_AUTO_FIELDS, "open_windows"):
            inherited_fields[field] = getattr(stored, field)
    return Experiment.from_dict(inherited_fields | stated_fields)


def _inherit_suspension(offer: Offer, stated: PartialSpec, stored: Experiment | None) -> Offer:
    """Return `offer` with the stored violations that the guardrails of `stated` still forbid.

    A stated `suspended` beside `violations` was read from a status, and so is not a request.
    """
    violations: tuple[Violation, ...] = ()
    if stored and (index := stored.offer_index_by_name.get(normalize_name(offer.name))) is not None:
        violations = tuple(
            violation
            for violation in stored.offers[index].violations
            if any(guardrail.is_violated_by(violation) for guardrail in stated.guardrails)
        )
    suspended = bool(violations) or (offer.suspended and not offer.violations)
    return offer.model_copy(update={"suspended": suspended, "violations": violations})


def _inherit_assignment_ttl(stored: Experiment, new_window: str) -> str:
    """Return the stored TTL. If that is the default, it grows to cover `new_window`."""
    default_ttl = get_default_assignment_ttl({"window": stored.window})
    if stored.assignment_ttl_seconds != parse_assignment_ttl(default_ttl):
        return stored.assignment_ttl
    return max(stored.assignment_ttl, new_window, key=parse_assignment_ttl)


def validate_edit(old: Experiment, new: Experiment) -> None:
    """Raise `ConflictError` if `new` changes the meaning of decisions logged under `old`."""
    removed_names = [name for name in old.offer_names if name not in new.offer_names]
    if removed_names:
        raise ConflictError(
            f"offers: {removed_names[0]!r} cannot be removed or renamed, because decisions have "
            "been logged under it; restore it, with `retired: true` to stop serving it"
        )
    retained_offers = [new.offers[new.get_offer_index(name)] for name in old.offer_names]
    old_weights = [offer.weight for offer in old.offers]
    new_weights = [offer.weight for offer in retained_offers]
    immutable_fields: list[tuple[str, object, object]] = [
        ("goal", old.goal, new.goal),
        ("objective", old.objective, new.objective),
        ("offers: control", _list_control_names(old), _list_control_names(new)),
        ("offers: weight", old_weights, new_weights),
        ("covariates", old.covariates, new.covariates),
        ("contrasts", old.contrasts, new.contrasts),
    ]
    for field, old_value, new_value in immutable_fields:
        if old_value != new_value:
            raise ConflictError(
                f"{field}: cannot change, because decisions have been logged under it; "
                f"{_CONFLICT_REMEDY}"
            )
    if old.outcome not in (None, new.outcome):
        raise ConflictError(
            f"outcome: cannot change from `{old.outcome}` to `{new.outcome}`, because decisions "
            f"have been logged under it; {_CONFLICT_REMEDY}"
        )
    if new.window_seconds < old.window_seconds:
        raise ConflictError(
            f"window: cannot be shortened from {old.window} to {new.window}, because decisions "
            f"have been logged under it; {_CONFLICT_REMEDY}"
        )
    if (old.assignment_ttl_seconds == 0) != (new.assignment_ttl_seconds == 0):
        raise ConflictError(
            f"assignment_ttl: cannot change from {old.assignment_ttl} to {new.assignment_ttl}, "
            f"because decisions have been logged, and 0s makes each one a trial; {_CONFLICT_REMEDY}"
        )


def defer_offer_changes(old: Experiment, new: Experiment) -> Experiment:
    """Return `new` with the offer list and `retired` flags of `old`.

    Offers are added and retired only at a batch boundary, so the result applies until the current
    batch closes. Raises `ConflictError` if that interim spec is invalid.
    """
    offers = [
        new.offers[new.get_offer_index(offer.name)].model_copy(update={"retired": offer.retired})
        for offer in old.offers
    ]
    try:
        return Experiment.from_dict(new.model_dump() | {"offers": offers})
    except BadInput as error:
        raise ConflictError(
            f"the current offers stay active until this batch closes, and with those: {error}"
        ) from None


def copy_suspensions(source: Experiment, deferred: Experiment) -> Experiment:
    """Return `deferred`, the spec of the next batch, with the suspensions of `source`.

    If that leaves no active offer, the offers that are active in `source` are not retired.
    """
    offers = list(deferred.offers)
    for offer in source.offers:
        index = deferred.get_offer_index(offer.name)
        fields = {"suspended": offer.suspended, "violations": offer.violations}
        offers[index] = offers[index].model_copy(update=fields)
    if not any(offer.is_active for offer in offers):
        for source_index in source.active_offer_indices:
            index = deferred.get_offer_index(source.offers[source_index].name)
            offers[index] = offers[index].model_copy(update={"retired": False})
    return deferred.model_copy(update={"offers": tuple(offers)})


def describe_suspension(offer: Offer) -> str:
    """Return why `offer` is suspended."""
    reasons = [violation.describe() for violation in offer.violations]
    return " and ".join(reasons) or "the spec says `suspended: true`"


def describe_auto_settings(
    old: Experiment, resolved: Experiment, *, has_amounts: bool
) -> list[str]:
    """Return a description of each setting that a fit has settled, for the policy history.

    `outcome: conversion` is described only if it ignores a `margin`, or the data `has_amounts`.
    """
    changes = []
    if resolved.outcome != old.outcome:
        if resolved.uses_amounts:
            changes.append("set outcome to `value`, because most conversions carry amounts")
        elif has_amounts or min(resolved.margins) < 1:
            changes.append(
                "set outcome to `conversion`, because the spec gives values or most conversions "
                "carry no amount"
            )
    if resolved.measure_no_offer != old.measure_no_offer:
        changes.append("measure no offer as an arm, because units that got no offer have converted")
    return changes


def describe_edit(old: Experiment, new: Experiment) -> list[str]:
    """Return a short description of each change from `old` to `new`, for the policy history."""
    unmatched_offers = {offer.name: offer for offer in old.offers}
    changes = []
    for offer in new.offers:
        old_offer = unmatched_offers.pop(offer.name, None)
        if old_offer is None:
            changes.append(f"add {offer.name!r}")
            continue
        if old_offer.retired != offer.retired:
            action = "retire" if offer.retired else "bring back"
            changes.append(f"{action} {offer.name!r}")
        if offer.suspended and (
            not old_offer.suspended or set(offer.violations) - set(old_offer.violations)
        ):
            changes.append(f"suspend {offer.name!r}, because {describe_suspension(offer)}")
        elif old_offer.suspended and not offer.suspended:
            changes.append(f"lift the suspension of {offer.name!r}")
        changes.extend(
            f"{field} of {offer.name!r}"
            for field in offer.list_changed_fields(old_offer)
            if field not in ("retired", "suspended", "violations")
        )
    changes.extend(f"remove {name!r}" for name in unmatched_offers)
    # Iterating over a model would also yield its cached properties.
    fields = (field for field in Experiment.model_fields if field != "offers")
    return changes + [field for field in fields if getattr(old, field) != getattr(new, field)]


def _list_control_names(experiment: Experiment) -> list[str]:
    return [offer.name for offer in experiment.offers if offer.control]
