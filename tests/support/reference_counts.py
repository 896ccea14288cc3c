"""The rules of `docs/counting.md` in plain Python, to check the ledger. It imports no product code.

Records are the dicts of the event log. Different decisions of a unit must have different times.
"""

from collections import defaultdict
from dataclasses import dataclass
from decimal import Decimal
from math import inf
from operator import itemgetter

MAX_SET_SIZE = 100
CLOCK_SKEW_SECONDS = 60


@dataclass
class Row:
    """A trial or an observation."""

    unit_id: str
    offer: str | None
    batch: int
    randomized: bool
    is_repeat: bool
    matures_at: float
    impressions: int = 0
    spend: Decimal = Decimal(0)
    converted: bool = False
    value: Decimal = Decimal(0)
    has_amount: bool = False
    started_at: float = 0.0
    converted_at: float = inf


@dataclass
class Impression:
    decision: dict
    time: float
    cost: Decimal
    batch: int


def to_decimal(amount):
    return Decimal(str(amount or 0))


def is_offer_decision(record):
    return record.get("assignment", {}).get("offer") is not None


def is_sticky_decision(record):
    """Return whether `record` has an offer, or a randomized assignment of no offer."""
    return is_offer_decision(record) or record.get("assignment", {}).get("randomized", False)


def get_open_batch(record):
    return record["batch"] if "batch" in record else record["assignment"]["batch"]


def select_records(records, *types):
    return sorted((r for r in records if r["type"] in types), key=itemgetter("time"))


def keep_earliest(records):
    """Return the first record of each `id`, given `records` in order of time."""
    earliest = {}
    for record in records:
        earliest.setdefault(record["id"], record)
    return list(earliest.values())


def apply_links(records):
    """Return each linked id's set, its group of trusted links, and when a public link attached it.

    The time is negative infinity for a group that no public link attached.
    """
    links = sorted(
        select_records(records, "alias"), key=itemgetter("time", "unit_id", "previous_id")
    )
    ids = {link[key] for link in links for key in ("unit_id", "previous_id")}
    sets, groups = {id_: {id_} for id_ in ids}, {id_: {id_} for id_ in ids}
    attached_at = dict.fromkeys(ids, -inf)
    for link in links:
        previous_id, unit_id = pair = link["previous_id"], link["unit_id"]
        joined_set = sets[previous_id] | sets[unit_id]
        unlinked_ids = [id_ for id_ in pair if len(sets[id_]) == 1]
        if len(joined_set) > MAX_SET_SIZE or not (link["trusted"] or unlinked_ids):
            continue
        if link["trusted"]:
            earlier, later = sorted(attached_at[id_] for id_ in pair)
            is_same_set = unit_id in sets[previous_id]
            if not is_same_set and earlier > -inf:  # only public links lead to the two sets' roots
                roots = [id_ for id_ in sets[previous_id] if attached_at[id_] == -inf]
                attached_at |= dict.fromkeys(roots, link["time"])
            is_confirmed = is_same_set and earlier == -inf
            group = groups[previous_id] | groups[unit_id]
            groups |= dict.fromkeys(group, group)
            attached_at |= dict.fromkeys(group, -inf if is_confirmed else later)
        else:
            attached_at[unlinked_ids[0]] = link["time"]
        sets |= dict.fromkeys(joined_set, joined_set)
    return sets, groups, attached_at


def resolve_units(records, experiment_name):
    """Return the unit of each id that an alias names, as the unit's lowest id."""
    sets, groups, attached_at = apply_links(records)
    assigned_at = defaultdict(lambda: inf)
    for record in filter(is_sticky_decision, records):
        if record["experiment"] == experiment_name and record["type"] != "override":
            id_ = record["unit_id"]
            assigned_at[id_] = min(assigned_at[id_], record["time"])

    def is_kept_apart(unit_id):
        time = attached_at[unit_id]
        earlier_ids = [id_ for id_ in sets[unit_id] if attached_at[id_] < time]
        sides = groups[unit_id], earlier_ids
        return all(any(assigned_at[id_] < time for id_ in side) for side in sides)

    apart_ids = set(filter(is_kept_apart, sets))
    return {id_: min(groups[id_] if id_ in apart_ids else sets[id_] - apart_ids) for id_ in sets}


def group_by_unit(records, experiment_name):
    """Return each unit's records, without other experiments' records."""
    units, records_by_unit = resolve_units(records, experiment_name), defaultdict(list)
    for record in records:
        if record.get("experiment", experiment_name) == experiment_name:
            records_by_unit[units.get(record["unit_id"], record["unit_id"])].append(record)
    return records_by_unit


def list_siblings(records, experiment_name):
    """Return each unit's siblings, which a public link could not merge with it, and since when."""
    sets, _, attached_at = apply_links(records)
    units, siblings = resolve_units(records, experiment_name), defaultdict(dict)
    for id_, unit in units.items():
        main_unit = units[min(sets[id_], key=attached_at.get)]
        if unit != main_unit:
            siblings[unit][main_unit] = siblings[main_unit][unit] = attached_at[id_]
    return siblings


def list_decisions(records):
    """Return a unit's sticky decisions, including those that an ad platform reported."""
    candidates = select_records(records, "answer", "override", "impression")
    return keep_earliest(filter(is_sticky_decision, candidates))


def list_no_offer_decisions(records, window, ttl):
    """Return the decisions of a unit's one-batch assignments, and whether each is a new unit's."""
    sticky = [d["assignment"] for d in list_decisions(records) if d["type"] != "override"]
    sticky_batch = min((assignment["batch"] for assignment in sticky), default=inf)
    sticky_at = min((assignment["time"] for assignment in sticky), default=inf)
    decisions = []
    for decision in keep_earliest(select_records(records, "answer")):
        assignment = decision["assignment"]
        is_new = (
            not ttl
            or assignment["batch"] < sticky_batch
            or assignment["time"] + window <= sticky_at
        )
        is_successor = assignment.get("renewal") or assignment["time"] - sticky_at >= ttl
        if not is_sticky_decision(decision) and (is_new or is_successor):
            decisions.append((decision, is_new))
    return decisions


def list_impressions(records, decisions):
    decisions = list(filter(is_offer_decision, decisions))
    fallback_ids = {record["id"] for record in select_records(records, "fallback")}
    events = select_records(records, "answer", "override", "impression")
    exposures = [
        event
        for event in events
        if event["type"] == "impression" or (event["shown"] and event["id"] not in fallback_ids)
    ]
    reported_costs = {event["id"]: event["paid"] for event in events if "paid" in event}
    impressions = []
    for event in keep_earliest(exposures):
        same_id = [d for d in decisions if d["id"] == event["id"]]
        earlier = [d for d in decisions if d["time"] <= event["time"]]
        if decisions:
            decision = (same_id or earlier or decisions[:1])[-1]
            cost = to_decimal(reported_costs.get(event["id"], decision["cost"]))
            time = max(event["time"], decision["time"])
            impressions.append(Impression(decision, time, cost, get_open_batch(event)))
    return impressions


def list_forwarded_refunds(records):
    """Return the refunds among a sibling's `records` that name none of its own conversions."""
    names = {
        r.get(key) for r in select_records(records, "conversion") for key in ("id", "order_id")
    }
    return [r for r in select_records(records, "refund") if r["conversion_id"] not in names]


def list_orders(records, sibling_records, goal):
    """Return the id, time and net amount or None of a unit's orders not refunded in full."""
    conversions = [r for r in select_records(records, "conversion") if r["goal"] == goal]
    refunds = keep_earliest(
        select_records(records + list_forwarded_refunds(sibling_records), "refund")
    )
    orders = []
    for conversion in keep_earliest(conversions):
        refunded_values = [
            refund.get("value")
            for refund in refunds
            if refund["conversion_id"] in (conversion["id"], conversion.get("order_id"))
            and refund["goal"] in (goal, None)
        ]
        amount = to_decimal(conversion.get("value")) - sum(map(to_decimal, refunded_values))
        is_used_up = refunded_values and "value" in conversion and amount <= 0
        if None not in refunded_values and not is_used_up:
            amount = max(amount, 0) if "value" in conversion else None
            orders.append((conversion["id"], conversion["time"], amount))
    return orders


def list_assignment_starts(decisions, ttl):
    """Return the decisions from which periods are counted."""
    starts, newest_time = [], -inf
    for decision in decisions:
        if decision["type"] == "override":
            continue
        assignment = decision["assignment"]
        gap = assignment["time"] - newest_time
        if not starts or not ttl or gap >= ttl or (gap > 0 and assignment.get("renewal")):
            starts.append(decision)
        newest_time = max(newest_time, assignment["time"])
    return starts


def count_unit(unit_id, records, window, ttl):
    """Return a unit's trials and observations, and a function that attributes a conversion."""
    decisions = list_decisions(records)
    starts = list_assignment_starts(decisions, ttl)
    if not starts:
        return [], [], lambda time: (None, None)
    first = starts[0]
    impressions = list_impressions(records, decisions)
    impressions = [i for i in impressions if i.decision["time"] >= first["time"]]
    decisions = [d for d in decisions if d["time"] >= first["time"]]
    trials = {}

    def add_to_trial(decision, time, batch):
        """Return the trial of `decision`'s offer and assignment whose period contains `time`."""
        offer = decision["assignment"]["offer"]
        start = max(s["time"] for s in starts if s["time"] <= decision["time"])
        key = (start, (time - start) // window, offer)
        is_repeat = bool(trials)
        randomized = decision["assignment"]["randomized"] and (
            not is_repeat or (not ttl and time == start)
        )
        trial = trials.setdefault(key, Row(unit_id, offer, batch, randomized, is_repeat, -inf))
        trial.started_at = min(trial.started_at or inf, time)
        if trial.is_repeat:
            trial.batch = min(trial.batch, batch)
        trial.matures_at = max(trial.matures_at, time + window)
        return trial

    first_batch = first["assignment"]["batch"]
    decided = {
        d["time"]: add_to_trial(d, d["time"], first_batch if d is first else get_open_batch(d))
        for d in decisions
    }
    observation = Row(**vars(decided[first["time"]]) | {"matures_at": first["time"] + window})

    # As with a control offer, no impression is needed to confirm a decision of no offer.
    shown = {time: trial for time, trial in decided.items() if trial.offer is None}
    for impression in impressions:
        time, decision = impression.time, impression.decision
        if time - decision["time"] < window:
            trial = decided[decision["time"]]
        else:
            trial = add_to_trial(decision, time, impression.batch)
        trial.matures_at = max(trial.matures_at, time + window)
        shown[time] = trial
        for row in [trial, observation] if time < observation.matures_at else [trial]:
            row.impressions += 1
            row.spend += impression.cost

    def attribute_conversion(time):
        """Return the trial and the observation that a conversion at `time` belongs to, or None."""
        candidates = [
            *(t for t in sorted(shown, reverse=True) if 0 <= time - t <= window),
            *(t for t in sorted(decided, reverse=True) if 0 <= time - t <= window),
            *(t for t in sorted(decided | shown) if 0 < t - time <= CLOCK_SKEW_SECONDS),
        ]
        if not candidates:
            return None, None
        is_observed = time <= observation.matures_at and candidates[0] < observation.matures_at
        return (decided | shown)[candidates[0]], observation if is_observed else None

    observations = [observation] if ttl else [decided[start["time"]] for start in starts]
    return list(trials.values()), observations, attribute_conversion


def count_no_offers(unit_id, records, window, ttl):
    """Return the result of `count_unit` for a unit's no-offer assignments that last one batch."""
    start_times, trials, observations, decided = {}, {}, {}, {}
    for decision, is_new in list_no_offer_decisions(records, window, ttl):
        time, batch = decision["time"], decision["assignment"]["batch"]
        assignment_key = batch if ttl else decision["id"]
        period = (time - start_times.setdefault(assignment_key, time)) // window
        key, is_repeat = (assignment_key, period), period > 0 or not is_new
        row = Row(unit_id, None, batch, False, is_repeat, time + window, started_at=time)
        if not is_repeat:
            observations.setdefault(key, Row(**vars(row)))
        trials.setdefault(key, row).matures_at = time + window
        decided[time] = key

    def attribute_conversion(time):
        candidates = [
            *(t for t in sorted(decided, reverse=True) if 0 <= time - t <= window),
            *(t for t in sorted(decided) if 0 < t - time <= CLOCK_SKEW_SECONDS),
        ]
        if not candidates:
            return None, None
        key = decided[candidates[0]]
        observation = observations.get(key)
        return trials[key], observation if observation and time <= observation.matures_at else None

    return list(trials.values()), list(observations.values()), attribute_conversion


def count_history(records, experiment, goal=None):
    """Return all trials and all observations of `experiment`, both mature and pending."""
    window, ttl = experiment.window_seconds, experiment.assignment_ttl_seconds
    records_by_unit = group_by_unit(records, experiment.name)
    siblings = list_siblings(records, experiment.name)
    trials, observations, attributors = [], [], defaultdict(list)
    for unit, unit_records in records_by_unit.items():
        for count in (count_unit, count_no_offers):
            unit_trials, unit_observations, attributor = count(unit, unit_records, window, ttl)
            trials += unit_trials
            observations += unit_observations
            attributors[unit].append(attributor)

    def attribute_conversion(unit, time):
        credits = (attributor(time) for attributor in attributors[unit])
        return next((credit for credit in credits if credit[0]), (None, None))

    for unit, unit_records in records_by_unit.items():
        sibling_records = [r for sibling in siblings[unit] for r in records_by_unit[sibling]]
        resent_ids = {r["id"] for r in select_records(sibling_records, "conversion")}
        for id_, time, amount in list_orders(
            unit_records, sibling_records, goal or experiment.goal
        ):
            others = [s for s, t in siblings[unit].items() if t <= time and id_ not in resent_ids]
            credits = [attribute_conversion(candidate, time) for candidate in (unit, *others)]
            trial = next((trial for trial, _ in credits if trial), None)
            for row in filter(None, [trial, *(observation for _, observation in credits)]):
                row.converted = True
                row.converted_at = min(row.converted_at, time)
                row.has_amount |= amount is not None
                row.value += amount or 0
    return trials, observations
