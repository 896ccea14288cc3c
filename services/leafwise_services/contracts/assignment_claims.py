"""How allocation and modeling write an assignment to the policy store."""

from leafwise_services.contracts.event_records import Assignment
from leafwise_services.contracts.ports import AssignmentClaim


def build_claim(experiment: str, unit_id: str, assignment: Assignment) -> AssignmentClaim:
    return AssignmentClaim(
        experiment,
        unit_id,
        assignment.batch,
        assignment.to_bytes(),
        expires_after_batch(assignment),
    )


def expires_after_batch(assignment: Assignment) -> bool:
    """Return whether the unit is new again in the next batch.

    A no-offer renewal stays in the store, so that its successor is a renewal too.
    """
    return assignment.is_batch_scoped and not assignment.is_renewal
