"""Guardrails suspend a harmful offer, and only an edit of the guardrail lifts the suspension."""

import numpy as np

from leafwise_services.cli.output.experiments import show_statuses
from support.api_client import make_unit_ids
from support.polling import wait_until

# By offer: the rates of clicks and of unsubscribes.
RATES = {"plain": (0.05, 0.02), "pushy": (0.15, 0.07), "kind": (0.08, 0.02)}


def create_spec(max_increase=0.01, **fields):
    guardrails = [{"goal": "unsubscribe", "max_increase": max_increase}]
    return {"offers": [*RATES], "covariates": [], "guardrails": guardrails} | fields


def send_traffic(api):
    """Assign 4,500 units and send their events. Return the ids of those that got `pushy`."""
    unit_ids = np.array(make_unit_ids(4_500))
    offers = api.decide_offers(unit_ids.tolist())
    has_event = np.random.default_rng(0).random((len(offers), 2)) < [RATES[o] for o in offers]
    api.send_conversions(unit_ids[has_event[:, 0]].tolist())
    api.send_conversions(unit_ids[has_event[:, 1]].tolist(), goal="unsubscribe")
    return unit_ids[np.array(offers) == "pushy"].tolist()


def list_served_offers(api, prefix):
    return set(api.decide_offers(make_unit_ids(200, prefix)))


def get_last_reason(api):
    return api.request_json("GET", "/history")[-1]["reason"]


def test_harmful_offer_stays_suspended_until_guardrail_is_relaxed(api, capsys):
    api.apply_spec(**create_spec())
    holders = send_traffic(api)
    status = api.close_batch()
    [suspension] = status["suspended"]
    assert suspension["offer"] == "pushy"
    reasons = [entry["reason"] for entry in api.request_json("GET", "/history")]
    assert any(f"suspend 'pushy', because {suspension['reason']}" in text for text in reasons)
    show_statuses([status])
    assert "'pushy' is suspended" in capsys.readouterr().out
    assert list_served_offers(api, "new") == {"plain", "kind"}
    assert "pushy" not in api.decide_offers(holders[:50])

    assert api.apply_spec(**create_spec())["revision"] == status["revision"]
    assert api.request_json("POST", "/rollback")["suspended"] == [suspension]
    assert list_served_offers(api, "rolled back") == {"plain", "kind"}
    assert api.apply_spec(**create_spec(0.011))["suspended"] == [suspension]

    assert api.apply_spec(**create_spec(0.1))["suspended"] == []
    assert get_last_reason(api) == "edited: lift the suspension of 'pushy', guardrails"
    assert "pushy" in list_served_offers(api, "lifted")
    # A stricter guardrail acts before the response.
    assert api.apply_spec(**create_spec())["suspended"] == [suspension]


def test_offer_is_suspended_within_batch_and_deferred_edit_keeps_that(api):
    api.apply_spec(**create_spec())
    send_traffic(api)
    api.apply_spec(**create_spec(offers=[*RATES, "added"]))
    api.advance_past_window()
    wait_until(lambda: api.get_status()["suspended"])
    status = api.get_status()
    assert (status["batch"], status["waiting"]) == (0, ["add 'added'"])
    assert get_last_reason(api).startswith("suspend 'pushy', because it violates the guardrail")
    assert [row["offer"] for row in api.get_report()["guardrails"] if row["violated"]] == ["pushy"]
    assert api.close_batch()["suspended"] == status["suspended"]
    assert list_served_offers(api, "new") == {"plain", "kind", "added"}


def test_late_events_suspend_selected_offer_after_the_end(api):
    api.apply_spec(**create_spec(0.1, objective="best_offer", batches={"size": 10**6, "count": 1}))
    holders = send_traffic(api)
    event_time = api.clock() + 60
    assert api.close_batch()["state"] == "finished"
    assert list_served_offers(api, "before") == {"pushy"}
    api.send_conversions(holders[:400], goal="unsubscribe", time=event_time)
    wait_until(lambda: api.get_status()["suspended"])
    assert list_served_offers(api, "after") == {"kind"}
