import msgspec
from msgspec.structs import replace

from leafwise_services.contracts.event_records import Assignment


def test_assignment_keeps_stored_field_order():
    assignment = Assignment(
        format_version=1,
        offer="a",
        probability=0.5,
        randomized=True,
        batch=2,
        time=3.0,
        context=msgspec.Raw(b"{}"),
        unrecognized_values={"device": "tv"},
        segment=4,
        expected_rate=0.1,
        expected_value=0.2,
        restricted=False,
    )
    version_1_values = [1, "a", 0.5, True, 2, 3.0, b"{}", {"device": "tv"}, 4, 0.1, 0.2, False]
    assert Assignment.from_bytes(msgspec.msgpack.encode(version_1_values)) == assignment
    renewal = replace(assignment, is_renewal=True)
    stored = msgspec.msgpack.encode([*version_1_values, True])
    assert renewal.to_bytes() == stored
    assert Assignment.from_bytes(stored) == renewal
