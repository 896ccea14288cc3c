"""Aliases, refunds and conversions without ids, from the HTTP routes to the report."""

import pytest

from support.api_client import make_unit_ids
from support.orders import get_order_totals


def send_as_json(api, key, event):
    return api.http.post("/v1/events", json=event, headers={"authorization": f"Bearer {key}"})


def send_as_pixel(api, key, event):
    return api.http.get("/v1/pixel.gif", params=event, headers={"authorization": f"Bearer {key}"})


def send_as_form(api, key, event):
    return api.http.post("/v1/postback", data=event, headers={"authorization": f"Bearer {key}"})


SENDERS = (send_as_json, send_as_pixel, send_as_form)


def test_purchases_without_id_or_time_add_up(shop, keys):
    unit_id = shop.name
    shop.decide(unit_id)
    purchase = {"type": "conversion", "unit_id": unit_id, "goal": shop.name, "value": 10}
    for _ in range(2):
        send_as_pixel(shop, keys["track"], purchase | {"type": "sale"}).raise_for_status()
    assert shop.send_events(purchase, purchase)["accepted"] == 2
    assert get_order_totals(shop) == (1, 40)


def test_revenue_and_timestamp_are_read_on_every_route(shop, keys):
    unit_ids = make_unit_ids(len(SENDERS), shop.name)
    shop.decide_many(unit_ids)
    purchase = {"type": "conversion", "goal": shop.name, "revenue": 12.5}
    purchase["timestamp"] = int(shop.clock() + 60) * 1000
    shop.advance_past_window()  # at their arrival time, the purchases would be late
    for send_event, unit_id in zip(SENDERS * 2, unit_ids * 2, strict=True):
        send_event(shop, keys["track"], purchase | {"unit_id": unit_id}).raise_for_status()
    assert get_order_totals(shop) == (3, 37.5)


@pytest.mark.parametrize("key_name", ["track", "decide"])
def test_login_keeps_offer_and_credits_purchase(shop, keys, key_name):
    anonymous_ids, user_ids = (make_unit_ids(18, f"{shop.name}-{kind}") for kind in "au")
    offers = shop.decide_offers(anonymous_ids)
    shop.clock.advance(60)
    for index, user_id in enumerate(user_ids):
        alias = {"type": "alias", "unit_id": user_id, "previous_id": anonymous_ids[index]}
        SENDERS[index % 3](shop, keys[key_name], alias).raise_for_status()
        assert shop.decide(user_id)["offer"] == offers[index]
    shop.send_conversions(user_ids, goal=shop.name, value=2)
    assert get_order_totals(shop) == (18, 36)
    assert shop.get_report()["units"] == 18


def test_refunds_are_subtracted_on_every_route(shop, keys):
    unit_ids = make_unit_ids(7, shop.name)
    shop.decide_many(unit_ids)
    shop.send_conversions(unit_ids, goal=shop.name, id="order-7", value=40)
    for index, send_event in enumerate(SENDERS):
        refund = {"type": "refund", "conversion_id": "order-7", "unit_id": unit_ids[index]}
        partial_refund = refund | {"unit_id": unit_ids[3 + index], "value": 15, "goal": shop.name}
        for event in (refund, partial_refund, partial_refund):
            send_event(shop, keys["decide"], event).raise_for_status()
    assert get_order_totals(shop) == (4, 3 * (40 - 15 - 15) + 40)


def test_forged_aliases_and_refunds_change_no_offer_and_no_order(shop, keys):
    unit_ids = make_unit_ids(30, shop.name)
    offers = shop.decide_offers(unit_ids)
    shop.send_conversions(unit_ids[::2], goal=shop.name, id="order-7", value=40)
    assert get_order_totals(shop) == (15, 600)
    report = shop.get_report()

    key = keys["track"]
    for index, unit_id in enumerate(unit_ids):
        send_event = SENDERS[index % 3]
        alias = {"type": "alias", "unit_id": unit_id, "time": 1, "trusted": True}
        for previous_id in (unit_ids[index - 1], f"{shop.name}-forger"):
            send_event(shop, key, alias | {"previous_id": previous_id}).raise_for_status()
        refund = {"type": "refund", "unit_id": unit_id, "conversion_id": "order-7"}
        response = send_event(shop, key, refund | {"goal": shop.name})
        assert response.status_code == 403
        assert response.json()["detail"] == "refunds need a key with the scope decide"
    properties = {"order_id": "order-7"}
    calls = [{"event": "Order Refunded", "userId": unit_ids[0], "properties": properties}]
    calls.append({"type": "alias", "userId": unit_ids[0], "previousId": unit_ids[2]})
    result = shop.with_key(key).http.post("/v1/batch", json={"batch": calls}).json()
    assert result["rejected"] == [{"index": 0, "reason": response.json()["detail"]}]

    new_report = shop.get_report()
    for field in ("units", "offers", "batches", "effects", "profit"):
        assert new_report[field] == report[field]
    assert shop.decide_offers(unit_ids) == offers


def test_decide_key_is_never_accepted_as_parameter(shop, keys):
    keyless_api = shop.with_key(None)
    refund = {"type": "refund", "unit_id": "u", "conversion_id": "order-7"}
    for name in ("decide", "server"):
        parameters = refund | {"key": keys[name]}
        for response in (
            keyless_api.http.get("/v1/pixel.gif", params=parameters),
            keyless_api.http.post("/v1/postback", data=parameters),
        ):
            assert response.status_code == 403
            assert "only the track scope" in response.text


def test_decide_key_cannot_send_conversion(shop, keys):
    conversion = {"type": "conversion", "unit_id": "u", "goal": shop.name}
    responses = [send_event(shop, keys["decide"], conversion) for send_event in SENDERS]
    call = {"userId": "u", "anonymousId": "a", "event": shop.name}
    responses.append(shop.with_key(keys["decide"]).http.post("/v1/track", json=call))
    assert [response.status_code for response in responses] == [403] * 4
