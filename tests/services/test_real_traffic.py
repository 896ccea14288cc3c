"""Auctions, repeat visits, logins and refunds over HTTP, with default settings and known totals."""

from collections import Counter
from random import Random

import pytest

from leafwise_services.runtime.api_keys import create_key
from support.api_client import HOUR_SECONDS, make_unit_ids, run_embedded_services

DAY_SECONDS = 24 * HOUR_SECONDS


def create_experiment(api, **fields):
    """Apply a spec in which everything but `fields` has its default, so `window` is a day."""
    api.request_json("PUT", json={"goal": "click"} | fields)


def refit_after_window(api):
    api.clock.advance(DAY_SECONDS + 1)
    # The response is 409 if the batch was full, and modeling has closed it already.
    assert api.send_request("POST", "/close-batch").status_code in (200, 409)
    assert api.get_status()["batch"] > 0


def get_new_unit_share(api, offer):
    requests = [{"unit_id": unit_id} for unit_id in make_unit_ids(1000, "new")]
    decisions = api.request_json("POST", "/preview", json={"requests": requests})["decisions"]
    return [decision["offer"] for decision in decisions].count(offer) / len(decisions)


def get_offer_totals(report, field):
    return {offer["name"]: offer[field] for offer in report["offers"]}


def get_lost_events_check(report):
    return next(check for check in report["checks"] if check["name"] == "lost_events")


def group_by_offer(api, unit_ids, **fields):
    groups = {}
    for unit_id, offer in zip(unit_ids, api.decide_offers(unit_ids, **fields), strict=True):
        groups.setdefault(offer, []).append(unit_id)
    return groups


def test_daily_auction_reports_exact_profit_and_keeps_bidding(api):
    create_experiment(api, offers=["ad"], cost=0.008)
    rng, unit_ids = Random(0), make_unit_ids(12_000)
    impression_count = click_count = 0
    for day in range(6):
        for bidders in (unit_ids[:6000], unit_ids[6000:]):
            assert set(api.decide_offers(bidders, defer=True, request_id=f"bid{day}")) == {"ad"}
        shown_ids = [unit_id for unit_id in unit_ids if rng.random() < 0.2]
        clicked_ids = [unit_id for unit_id in shown_ids if rng.random() < 0.02]
        api.send_impressions(shown_ids, id=f"bid{day}")
        api.clock.advance(600)
        api.send_conversions(clicked_ids)
        api.clock.advance(DAY_SECONDS - 600)
        impression_count += len(shown_ids)
        click_count += len(clicked_ids)
    refit_after_window(api)

    report = api.get_report()
    expected_profit = click_count - 0.008 * impression_count
    assert expected_profit > 140
    assert report["profit"] == pytest.approx(expected_profit, abs=1e-6)
    assert (report["units"], report["trials"], report["pending"]) == (12_000, 72_000, 0)
    [offer] = report["offers"]
    assert (offer["shown"], offer["conversions"]) == (impression_count, click_count)
    assert [check["name"] for check in report["checks"] if not check["ok"]] == []
    assert get_new_unit_share(api, "ad") > 0.99


@pytest.mark.parametrize(("returning_buyer_count", "expected_profit"), [(0, -120), (80, 600)])
def test_repeat_visits_leave_mature_batch_unchanged(api, returning_buyer_count, expected_profit):
    create_experiment(api, offers=["ad"], cost=0.05)
    rng, unit_ids = Random(0), make_unit_ids(400)
    api.decide_many(unit_ids)
    api.send_conversions(unit_ids[:80])
    refit_after_window(api)
    [first_batch] = api.get_report()["batches"]
    assert first_batch["profit"] == pytest.approx(60)

    for _ in range(9):
        api.decide_many(unit_ids)
        api.send_conversions(rng.sample(unit_ids, returning_buyer_count))
        api.clock.advance(DAY_SECONDS + 1)
    refit_after_window(api)

    report = api.get_report()
    assert report["batches"][0] == first_batch
    assert (report["units"], report["trials"]) == (400, 4000)
    assert report["profit"] == pytest.approx(expected_profit)
    # An offer that loses money keeps only the exploration sample, a fifth of new units.
    assert get_new_unit_share(api, "ad") == pytest.approx(
        1 if expected_profit > 0 else 0.2, abs=0.05
    )


def test_policy_prices_repeat_visits_within_one_window(api):
    create_experiment(api, offers=["ad"], cost=0.05)
    unit_ids = make_unit_ids(400)
    api.decide_many(unit_ids)
    api.send_conversions(unit_ids[:80])
    for _ in range(9):
        api.clock.advance(HOUR_SECONDS)
        api.decide_many(unit_ids)
    refit_after_window(api)

    report = api.get_report()
    assert (report["trials"], report["impressions"]) == (400, 4000)
    assert report["profit"] == pytest.approx(-120)
    assert get_new_unit_share(api, "ad") == pytest.approx(0.2, abs=0.05)


def test_purchases_after_segment_identify_count_for_anonymous_id(tmp_path):
    _, track_key = create_key(tmp_path / "keys.json", frozenset(["track"]), None)
    _, admin_key = create_key(tmp_path / "keys.json", frozenset(["admin"]), None)
    with run_embedded_services(tmp_path) as keyless_api:
        api = keyless_api.with_key(admin_key)
        create_experiment(api, offers=["guest", "member"], goal="Order Completed")
        groups = group_by_offer(api, make_unit_ids(4000, "anonymous"))
        api.clock.advance(600)
        # The rates are 10% and 14%. Without the orders after a login, the second would be 7%.
        buyers = {"guest": groups["guest"][::10], "member": groups["member"][::7]}
        order = {"type": "track", "event": "Order Completed"}
        calls = [order | {"anonymousId": id_} for id_ in buyers["guest"] + buyers["member"][::2]]
        for anonymous_id in buyers["member"][1::2]:
            user = {"userId": f"user-{anonymous_id}"}
            calls += [{"type": "identify", "anonymousId": anonymous_id} | user, order | user]
        response = keyless_api.http.post("/v1/batch", json={"batch": calls}, auth=(track_key, ""))
        assert response.json()["success"]
        refit_after_window(api)

        report = api.get_report()
        expected_conversions = {offer: len(unit_ids) for offer, unit_ids in buyers.items()}
        assert get_offer_totals(report, "conversions") == expected_conversions
        assert (report["units"], report["events"]["unmatched"]) == (4000, 0)
        [effect] = report["effects"]
        assert (effect["offer"], effect["baseline"]) == ("member", "guest")
        assert effect["difference"] == pytest.approx(1 / 7 - 1 / 10, abs=0.001)
        assert get_new_unit_share(api, "member") > 0.8


def test_clicks_go_to_creative_shown_under_growing_exclude(api):
    click_rates = {"plain": 0.02, "photo": 0.05, "video": 0.2}
    create_experiment(api, offers=list(click_rates))
    rng, click_counts = Random(0), Counter()
    seen_offers = {unit_id: [] for unit_id in make_unit_ids(900)}
    for _ in click_rates:
        requests = [{"unit_id": id_, "exclude": seen} for id_, seen in seen_offers.items()]
        response = api.request_json("POST", "/decide-many", json={"requests": requests})
        api.clock.advance(300)
        clicked_ids = []
        for decision in response["decisions"]:
            seen_offers[decision["unit_id"]].append(decision["offer"])
            if rng.random() < click_rates[decision["offer"]]:
                clicked_ids.append(decision["unit_id"])
                click_counts[decision["offer"]] += 1
        api.send_conversions(clicked_ids)
        api.clock.advance(300)
    refit_after_window(api)

    report = api.get_report()
    assert get_offer_totals(report, "conversions") == click_counts
    assert get_offer_totals(report, "shown") == dict.fromkeys(click_rates, 900)
    assert (report["units"], report["trials"], report["randomized_units"]) == (900, 2700, 900)
    assert get_new_unit_share(api, "video") > 0.8


def test_orders_are_net_of_refunds(api):
    create_experiment(api, offers=[{"name": "coupon", "value": 5}], goal="order", cost=0.1)
    unit_ids = make_unit_ids(100)
    api.decide_many(unit_ids)
    api.send_conversions(unit_ids[:30], goal="order", id="order-1", value=40)
    api.clock.advance(7 * DAY_SECONDS)
    assert api.get_report()["profit"] == pytest.approx(30 * 5 - 10)

    refund = {"type": "refund", "goal": "order", "conversion_id": "order-1"}
    refunds = [
        *(refund | {"unit_id": unit_id} for unit_id in unit_ids[:6]),
        *(refund | {"unit_id": unit_id, "value": 15, "id": "r1"} for unit_id in unit_ids[6:16]),
        *(refund | {"unit_id": unit_id, "value": 25, "id": "r2"} for unit_id in unit_ids[6:10]),
    ]
    for _ in range(2):  # the second delivery is a retry
        assert api.send_events(*refunds)["accepted"] == len(refunds)
        report = api.get_report()
        [offer] = report["offers"]
        assert (offer["conversions"], offer["value"]) == (20, 14 * 40 + 6 * 25)
        assert report["profit"] == pytest.approx(20 * 5 - 10)


def test_late_conversions_of_one_offer_fail_check_and_name_it(api):
    busy_api = api.for_experiment("busy")
    create_experiment(api, offers=["impulse", "considered"])
    create_experiment(busy_api, offers=["a", "b"])
    busy_ids, unit_ids = make_unit_ids(3000, "busy"), make_unit_ids(2000)
    busy_api.decide_many(busy_ids)
    busy_api.send_conversions(busy_ids)
    groups = group_by_offer(api, unit_ids, defer=True, request_id="view")
    api.send_impressions(unit_ids, id="view")
    api.clock.advance(HOUR_SECONDS)
    api.send_conversions(groups["impulse"][:100] + groups["considered"][:40])
    api.clock.advance(2 * DAY_SECONDS)
    api.send_conversions(groups["considered"][40:160])

    report = api.get_report()
    check = get_lost_events_check(report)
    assert not check["ok"]
    assert "considered" in check["message"]
    assert "impulse" not in check["message"]
    assert (report["events"]["accepted"], report["events"]["late"]) == (2000 + 140, 120)
    assert get_offer_totals(report, "conversions") == {"impulse": 100, "considered": 40}
    assert get_lost_events_check(busy_api.get_report())["ok"]

    create_experiment(api, offers=["impulse", "considered"], window="3d")
    api.clock.advance(DAY_SECONDS)
    report = api.get_report()
    assert get_offer_totals(report, "conversions") == {"impulse": 100, "considered": 160}
    assert get_lost_events_check(report)["ok"]


def test_lost_events_of_another_experiment_leave_finished_one_clean(api):
    create_experiment(api, offers=["a", "b"])
    unit_ids = make_unit_ids(400)
    api.decide_many(unit_ids)
    api.send_conversions(unit_ids[:80])
    api.clock.advance(DAY_SECONDS + 1)
    assert api.request_json("POST", "/stop")["state"] == "finished"
    clean_report = api.get_report()
    assert clean_report["events"]["received"] == clean_report["events"]["accepted"] == 80

    api.clock.advance(DAY_SECONDS)
    other_api = api.for_experiment("other")
    create_experiment(other_api, offers=["a", "b"])
    other_ids = unit_ids[:200] + make_unit_ids(200, "other")
    other_api.decide_many(other_ids)
    api.clock.advance(2 * DAY_SECONDS)
    api.send_conversions(other_ids)
    api.send_conversions(make_unit_ids(300, "stranger"))
    other_api.send_impressions(other_ids[:70], offer="unheard-of")
    api.send_conversions(other_ids[-30:], value="a lot")

    other_report = other_api.get_report()
    assert not get_lost_events_check(other_report)["ok"]
    lost_counts = [other_report["events"][status] for status in ("late", "unmatched", "rejected")]
    assert lost_counts == [400, 300, 100]
    report = api.get_report()
    assert report["events"] == clean_report["events"]
    assert report["checks"] == clean_report["checks"]
    assert get_lost_events_check(report)["ok"]


@pytest.fixture
def shop(tmp_path):
    """Clients with an admin key and with a public `track` key."""
    keys = [create_key(tmp_path / "keys.json", frozenset([s]), None)[1] for s in ("admin", "track")]
    with run_embedded_services(tmp_path) as api:
        yield [api.with_key(key) for key in keys]


def test_public_link_after_both_decisions_keeps_effect(shop):
    api, browser = shop
    create_experiment(api, offers=["guest", "member"])
    groups = group_by_offer(api, make_unit_ids(2000, "anonymous"))
    api.clock.advance(60)
    # Every member buys after a login, and the server renders the page before the link is sent.
    users = {f"user-{anonymous_id}": anonymous_id for anonymous_id in groups["member"][::5]}
    user_offers = api.decide_offers(users)
    api.clock.advance(1)
    browser.send_events(*({"type": "alias", "unit_id": u, "previous_id": users[u]} for u in users))
    api.clock.advance(1)
    api.send_conversions([*groups["guest"][::10], *users])
    api.clock.advance(DAY_SECONDS)

    report = api.get_report()
    assert sum(get_offer_totals(report, "conversions").values()) == report["events"]["received"]
    rates = {
        offer: (len(groups[offer][::step]) + user_offers.count(offer))
        / (len(groups[offer]) + user_offers.count(offer))
        for offer, step in (("guest", 10), ("member", 5))
    }
    [effect] = report["effects"]
    assert effect["difference"] == pytest.approx(rates["member"] - rates["guest"])
    assert (effect["difference"] > 0.05, effect["significant"]) == (True, True)


def test_returning_customer_on_new_cookie_keeps_order_and_refund(shop):
    api, browser = shop
    create_experiment(api, offers=["ad"])
    api.decide("user")
    api.clock.advance(7 * DAY_SECONDS)
    api.decide("cookie")
    api.clock.advance(1)
    browser.send_events({"type": "alias", "unit_id": "user", "previous_id": "cookie"})
    api.send_conversions(["user"], id="order", value=50)
    api.send_events({"type": "refund", "unit_id": "cookie", "conversion_id": "order", "value": 20})
    api.clock.advance(DAY_SECONDS)
    report = api.get_report()
    assert (report["offers"][0]["conversions"], report["offers"][0]["value"]) == (1, 30)
    assert (report["events"]["received"], report["events"]["accepted"]) == (2, 2)


def test_refund_is_divided_among_lines_of_order(api):
    create_experiment(api, offers=["ad"])
    api.decide("u")
    for line_id, value in (("first", 30), ("second", 70)):
        api.send_conversions(["u"], id=line_id, order_id="order", value=value)
    api.send_events({"type": "refund", "unit_id": "u", "conversion_id": "order", "value": 30})
    api.clock.advance(DAY_SECONDS)
    assert api.get_report()["offers"][0]["value"] == 70


@pytest.mark.parametrize("page", ["trial", "checkout"])
def test_check_fails_if_late_buyers_get_a_decision_first(api, page):
    checkout = api.for_experiment("checkout")
    for experiment in (api, checkout):
        create_experiment(experiment, offers=["quick", "slow"])
    groups = group_by_offer(api, make_unit_ids(1000))
    api.send_conversions(groups["quick"][::7] + groups["slow"][::20])
    api.clock.advance(2 * DAY_SECONDS)
    late_buyers = groups["slow"][1::3]
    api.for_experiment(page).decide_many(late_buyers)
    api.send_conversions(late_buyers)
    report = api.get_report()
    check = get_lost_events_check(report)
    assert (report["events"]["late"], check["ok"]) == (0, False)
    assert "'slow'" in check["message"]
    assert "'quick'" not in check["message"]
    assert "'slow'" in report["summary"][0]


def test_further_purchases_of_buyers_do_not_fail_check(api):
    create_experiment(api, offers=["a", "b"])
    unit_ids = make_unit_ids(200)
    api.decide_many(unit_ids)
    api.send_conversions(unit_ids[:40])
    api.clock.advance(30 * DAY_SECONDS)
    api.send_conversions(unit_ids[:30])
    report = api.get_report()
    assert (report["events"]["late"], get_lost_events_check(report)["ok"]) == (30, True)
