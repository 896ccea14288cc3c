"""Segment's links, orders and refunds."""

from contextlib import contextmanager
from datetime import UTC, datetime

import pytest
from segment.analytics import Client as Segment

from support.api_client import make_unit_ids
from support.orders import get_order_totals


@pytest.fixture(autouse=True)
def bypass_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@contextmanager
def open_segment_client(api, key):
    """Yield the unmodified library's client, and the keyword arguments that date a call."""
    errors = []
    client = Segment(key, api.url, upload_interval=0.02, on_error=lambda e, _: errors.append(e))
    yield client, {"timestamp": datetime.fromtimestamp(api.clock(), UTC)}
    client.shutdown()
    assert errors == []


def test_library_calls_with_both_ids_link_them(shop, keys):
    anonymous_ids, user_ids = (make_unit_ids(20, f"{shop.name}-{kind}") for kind in "au")
    offers = shop.decide_offers(anonymous_ids)
    shop.clock.advance(60)
    with open_segment_client(shop, keys["track"]) as (segment, now):
        link_functions = [
            lambda user, anonymous: segment.identify(user, anonymous_id=anonymous),
            lambda user, anonymous: segment.alias(anonymous, user),
            lambda user, anonymous: segment.page(user, anonymous_id=anonymous),
            lambda user, anonymous: segment.track(user, "Signed In", anonymous_id=anonymous),
        ]
        for index, user_id in enumerate(user_ids):
            link_functions[index % 4](user_id, anonymous_ids[index])
            segment.track(user_id, shop.name, {"amount": 2}, **now)
    assert shop.decide_offers(user_ids) == offers
    assert get_order_totals(shop) == (20, 40)


def test_library_refunds_order_for_every_goal(shop, keys):
    checkout = shop.for_experiment(f"{shop.name}-checkout")
    checkout.apply_spec(goal=checkout.name)
    unit_ids = make_unit_ids(4, shop.name)
    with open_segment_client(shop, keys["server"]) as (segment, now):
        for api in (shop, checkout):
            api.decide_many(unit_ids)
            for unit_id in unit_ids:
                segment.track(unit_id, api.name, {"order_id": 7, "revenue": 40}, **now)
        for unit_id, amount in zip(unit_ids, ({}, {"total": 15}, {"revenue": -5}), strict=False):
            for _ in range(2):
                refund = {"order_id": "7"} | amount
                segment.track(unit_id, "Order Refunded", refund, message_id="refund", **now)
    assert get_order_totals(shop) == get_order_totals(checkout) == (3, 25 + 35 + 40)


def test_single_call_routes_link_from_allowed_origin(shop, keys):
    keyless_api, origin = shop.with_key(None), "https://shop.example"
    for path, id_key in (("/v1/identify", "anonymousId"), ("/v1/alias", "previousId")):
        anonymous_id, user_id = f"{shop.name}{path}", f"{shop.name}{path}-user"
        shop.decide(anonymous_id)
        body = {"userId": user_id, id_key: anonymous_id, "writeKey": keys["track"]}
        response = keyless_api.http.post(path, json=body, headers={"origin": origin})
        assert response.json() == {"accepted": 1, "rejected": [], "ignored": 0, "success": True}
        assert response.headers["access-control-allow-origin"] == origin
        shop.send_conversions([user_id], goal=shop.name, value=3)
    assert get_order_totals(shop) == (2, 6)


def test_response_counts_each_call_once(shop):
    ids = {"userId": f"{shop.name}-user", "anonymousId": shop.name}
    calls = [
        {"type": "identify", "userId": "only"},
        {"type": "identify", "timestamp": "yesterday"} | ids,
        {"type": "alias", "userId": "only"},
        {"type": "track", "event": shop.name} | ids,
        {"type": "track", "event": "Order Refunded"} | ids,
        {"event": "Order Refunded", "properties": {"order_id": 7, "total": "12,50"}} | ids,
    ]
    result = shop.http.post("/v1/batch", json={"batch": calls}).json()
    assert (result["accepted"], result["ignored"]) == (2, 1)
    assert [(entry["index"], entry["reason"].split(":")[0]) for entry in result["rejected"]] == [
        (2, "previous_id"),
        (4, "conversion_id"),
        (5, "value"),
    ]


@pytest.mark.parametrize("later_key", ["userId", "anonymousId"])
def test_conversion_is_credited_once_to_earlier_assigned_id(shop, keys, later_key):
    ids = {key: f"{shop.name}-{key}" for key in ("userId", "anonymousId")}
    for key in sorted(ids, key=later_key.__eq__):
        shop.send_impressions([ids[key]], offer="b" if key == later_key else "a")
        shop.decide(ids[key])
        shop.clock.advance(120)
    call = {"event": shop.name, "messageId": "m", "properties": {"revenue": 9}} | ids
    for _ in range(2):
        assert shop.with_key(keys["track"]).http.post("/v1/track", json=call).json()["accepted"]
    shop.advance_past_window()
    assert [offer["value"] for offer in shop.get_report()["offers"]] == [9, 0, 0]


def test_copied_assignment_does_not_outrank_experiment_with_two_assignments(shop, keys):
    ids = {key: f"{shop.name}-{key}" for key in ("userId", "anonymousId")}
    for key, offer in (("anonymousId", "a"), ("userId", "b")):
        shop.decide(ids[key], exclude=list(set("abc") - {offer}))
        shop.clock.advance(120)
    page = shop.with_key(keys["track"])
    page.http.post("/v1/identify", json=ids)
    shop.clock.advance(120)
    other = shop.for_experiment(f"{shop.name}-other")
    other.apply_spec(goal=shop.name)
    other.decide(ids["userId"])  # stores one assignment under both ids
    page.http.post("/v1/track", json={"event": shop.name, "properties": {"revenue": 9}} | ids)
    shop.advance_past_window()
    assert [offer["value"] for offer in shop.get_report()["offers"]] == [9, 0, 0]
    assert get_order_totals(other) == (1, 9)


def test_server_order_is_unchanged_by_track_key(shop, keys):
    shop.decide(shop.name)
    order = {"type": "conversion", "unit_id": shop.name, "goal": shop.name, "id": "order-1"}
    shop.with_key(keys["server"]).http.post("/v1/events", json=order | {"value": 50})
    changes = [{"time": shop.clock() - 86_400}, {"value": 900}, {"id": "other", "value": -50}]
    page = shop.with_key(keys["track"])
    result = page.http.post("/v1/events", json=[order | change for change in changes]).json()
    assert [entry["index"] for entry in result["rejected"]] == [2]
    assert get_order_totals(shop) == (1, 50)


def test_order_refunded_is_conversion_if_it_is_a_goal(api):
    api.apply_spec(goal="Order Refunded")
    api.decide("u")
    call = {"event": "Order Refunded", "userId": "u", "properties": {"order_id": 7, "total": 9}}
    api.http.post("/v1/track", json=call)
    assert get_order_totals(api) == (1, 9)
