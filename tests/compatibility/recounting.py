"""How the counting rules in `docs/counting.md`, and the current tests, change 0.1.0's results."""

from copy import deepcopy

OVERRIDE_COST = 1.5
NO_OFFER_VISITOR = "bayes-2-1"  # 0.1.0 counted its `visit` as unmatched

_SKEW_CORRECTED_FIELDS = (
    *("low", "high", "anytime_low", "anytime_high"),
    *("p_value", "p_anytime", "p_holm", "p_anytime_holm"),
)


def apply_counting_changes(results):
    """Return the release's `results` as they must be counted, without the reports' `events`."""
    results = deepcopy(results)
    for result in results.values():
        del result["report"]["events"]  # see `sum_event_counts`
    _add_override_trial(results["bayes"])
    _remove_priced_values(results)
    _update_export_outcomes(results["bayes"]["export"])
    _remove_amount_bounds(results)
    _remove_refitted_values(results)
    if _has_unprompted_order(results["bayes"]):
        _add_unprompted_order(results["bayes"])
    return results


def recount_events(result):
    """Return the release's event counts, with the conversions of `NO_OFFER_VISITOR` accepted."""
    events, count = result["report"]["events"], 1 + _has_unprompted_order(result)
    return events | {
        "accepted": events["accepted"] + count,
        "unmatched": events["unmatched"] - count,
    }


def sum_event_counts(results):
    """Return the events that 0.1.0 counted for all experiments, and that concern one of them."""
    return {
        status: sum(result["report"]["events"][status] for result in results.values())
        for status in ("accepted", "duplicate", "late")
    }


def _add_override_trial(result):
    """The unit `restricted` was assigned `b`, and then shown `a`, which is a trial of `a`."""
    report, export = result["report"], result["export"]
    for shown_offer, assigned_offer in (report["offers"], report["secondary"][0]["offers"]):
        for name in ("units", "shown", "impressions"):
            shown_offer[name] += 1
        shown_offer["spend"] += OVERRIDE_COST
        shown_offer["rate"] = shown_offer["conversions"] / shown_offer["units"]
        assigned_offer["impressions"] -= 1
        assigned_offer["spend"] -= OVERRIDE_COST
    report["batches"][0]["units"] += 1
    report["batches"][0]["offers"]["a"] += 1
    index = export["unit_id"].index("restricted")
    export["spend"][index], export["times_shown"][index] = OVERRIDE_COST, 1
    for column in export.values():
        column.insert(index, column[index])
    for name, value in {"offer": "a", "device": None, "visits": None}.items():
        export[name][index + 1] = value  # the second request had no context


def _update_export_outcomes(export):
    """A unit with no offer has outcomes, and an order with no amount has no `value`."""
    export["visit"][export["unit_id"].index(NO_OFFER_VISITOR)] = 1
    outcomes = zip(export["converted"], export["value"], strict=True)
    # Each amount that the scenario sends is above 0.
    export["value"] = [None if converted and not value else value for converted, value in outcomes]


def _has_unprompted_order(result):
    """Only the deployed scenario, which has spooled units, sends one for `NO_OFFER_VISITOR`."""
    return "bayes-spooled-1" in result["export"]["unit_id"]


def _add_unprompted_order(result):
    """No offer becomes an arm, which has no randomized units yet and takes a share of the plan."""
    report, export = result["report"], result["export"]
    index = export["unit_id"].index(NO_OFFER_VISITOR)
    export["converted"][index], export["value"][index] = 1, None
    for name in ("effects", "profit_effects", "segment_effects"):
        for effect in report[name] + report["secondary"][0].get(name, []):
            for field in [field for field in effect if "anytime" in field]:
                del effect[field]
    report["policy_value"] = {"units": 0, "reason": "no offer has not been measured"}
    del report["benchmarks"]


def _remove_amount_bounds(results):
    """Tests on amounts allow for skewness. Their estimates and verdicts are still compared."""
    effects = list(results["best"]["report"]["profit_effects"])
    for result in results.values():
        effects += result["report"]["revenue_effects"] + result["report"]["segment_revenue_effects"]
    for effect in effects:
        for name in _SKEW_CORRECTED_FIELDS:
            del effect[name]


def _remove_refitted_values(results):
    """These two reports fit `model: bayes` again, and evaluate it at the default `spread`."""
    for name in ("budget", "paused"):
        report = results[name]["report"]
        report["policy_value"] = {key: report["policy_value"][key] for key in ("units", "reason")}
    oracle = results["paused"]["report"]["benchmarks"]["oracle"]
    del oracle["delta"], oracle["by_batch"]


def _remove_priced_values(results):
    """Where only some impressions have a reported cost, 0.1.0's models priced all at that cost.

    These values use the models' prices. They are still compared for the other experiments.
    """
    for name in ("bayes", "stopped"):
        oracle = results[name]["report"]["benchmarks"]["oracle"]
        del oracle["delta"], oracle["by_batch"]
    del results["stopped"]["report"]["policy_value"]["doubly_robust"]
    del results["bayes"]["value"]["doubly_robust"]
    report = results["bayes"]["report"]
    report["policy_value"] = {name: report["policy_value"][name] for name in ("units", "reason")}
