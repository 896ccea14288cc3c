"""Seeded random histories: the log records of people who return, log in, buy and get refunds."""

import json
from itertools import count, pairwise
from random import Random

from leafwise import Experiment
from leafwise.core.persistence import FORMAT_VERSION
from leafwise_services.contracts.event_records import CONVERSIONS_TOPIC, IMPRESSIONS_TOPIC
from leafwise_services.contracts.ports import TopicRecord

START_TIME = 1_800_000_000
WINDOW = 3600
COSTS = {"a": 0.07, "b": 0.13, "c": 0.29, "usual": 0.01, None: 0.0}
SPEC = {
    "goal": "order",
    "secondary_goals": ["signup"],
    "window": f"{WINDOW}s",
    "batches": {"size": 10**6},
    "offers": [
        {"name": "a", "value": 2, "cost": COSTS["a"]},
        {"name": "b", "value": 3.5, "cost": COSTS["b"]},
        {"name": "c", "value": 5, "cost": COSTS["c"]},
        {"name": "usual", "value": 1, "cost": COSTS["usual"], "control": True},
    ],
}
# They share their people, aliases and conversions. 2.5 hours is no multiple of the window.
EXPERIMENTS = [
    Experiment.from_dict(SPEC | {"name": name, "assignment_ttl": ttl})
    for name, ttl in [("expiring", "2.5h"), ("permanent", "forever"), ("unsticky", "0s")]
]


class HistoryGenerator:
    """Appends records to `records`, and the name of each one's case to `cases`.

    Args:
        seed: Determines the whole history.
        batch_seconds: The duration of each batch.
    """

    def __init__(self, seed, batch_seconds=2 * WINDOW):
        self.records, self.cases = [], []
        self._rng = Random(seed)
        self._batch_seconds = batch_seconds
        self._serial_numbers = count()
        self._used_times = set()
        self._assignments = {}  # by (experiment name, id), as in the policy store
        self._no_offers = {}  # the same, for the assignments that last one batch

    def add_people(self, person_count):
        """Add `person_count` people, and a shared computer whose ids exceed the cap."""
        for index in range(person_count):
            id_count = self._rng.choice([1, 1, 1, 2, 2, 3, 5])
            self._add_person([f"p{index}-{n}" for n in range(id_count)])
        self._add_shared_computer()
        return self

    def _add_person(self, ids):
        rng = self._rng
        self._used_times.clear()
        experiments = rng.sample(EXPERIMENTS, rng.randint(1, len(EXPERIMENTS)))
        is_on_platform = rng.random() < 0.08
        time = START_TIME + rng.randrange(4 * WINDOW)
        for _ in range(rng.choice([1, 1, 2, 4, 8, 12])):
            time, unit_id = self._reserve_time(time), rng.choice(ids)
            for experiment in experiments:
                if is_on_platform:
                    self._add_platform_impression(experiment, unit_id, time)
                elif rng.random() < 0.85:
                    self._add_visit(experiment, unit_id, ids, time)
            for _ in range(rng.choice([0, 0, 1, 1, 2])):
                self._add_conversion(ids, time)
            if len(ids) > 1 and rng.random() < 0.5:
                self._add_alias(*rng.sample(ids, 2), time + rng.randint(-200, 200))
            time += rng.choice([rng.randint(1, 90), self._draw_delay(), self._draw_delay()])

    def _add_shared_computer(self):
        self._used_times.clear()
        for index in range(110):
            unit_id, time = f"guest-{index}", self._reserve_time(START_TIME + 200 * index)
            self._add_alias(unit_id, "kiosk", time - 10, is_trusted=index % 4 > 0)
            if index % 10 == 0 or index > 95:
                for experiment in EXPERIMENTS:
                    self._add_visit(experiment, unit_id, [unit_id], time)
                self._add_conversion([unit_id], time)

    def _add_visit(self, experiment, unit_id, ids, time):
        rng = self._rng
        case, record_type, assignment = self._choose_assignment(experiment, unit_id, time)
        offer, batch = assignment["offer"], self._get_batch(time)
        is_deferred = offer not in (None, "usual") and rng.random() < 0.4
        key = {"experiment": experiment.name, "unit_id": unit_id, "id": self._create_id()}
        decision = key | {
            "shown": offer is not None and not is_deferred,
            "cost": COSTS[offer],
            "assignment": assignment,
        }
        if batch != assignment["batch"]:
            decision["batch"] = batch
        self._append(case, record_type, time, decision)
        if rng.random() < 0.05:
            self._append("retry", record_type, self._reserve_time(time + 2), decision)
        if offer is None:
            return
        if rng.random() < 0.1:
            self._append("fallback", "fallback", time + 1, key)
        if is_deferred and rng.random() < 0.6:
            case, delay = rng.choice(
                [
                    ("confirmation", rng.randrange(WINDOW)),
                    ("confirmation", rng.randrange(30)),
                    ("early confirmation", -rng.randint(1, 30)),
                    ("late confirmation", WINDOW + rng.choice([0, rng.randrange(2 * WINDOW)])),
                ]
            )
            self._add_impression(case, key | {"unit_id": rng.choice(ids)}, time + delay)
        elif rng.random() < 0.15:
            self._add_impression("reported cost", key, time + rng.randrange(30))
        if rng.random() < 0.15:
            further_key = key | {"unit_id": rng.choice(ids), "id": self._create_id()}
            self._add_impression("further impression", further_key, time + self._draw_delay())

    def _choose_assignment(self, experiment, unit_id, time):
        """Return the case, the record type and the assignment of a decision, as an allocator."""
        rng, ttl = self._rng, experiment.assignment_ttl_seconds
        stored = self._assignments.get((experiment.name, unit_id))
        is_active = stored is not None and time - stored["time"] < ttl
        fresh = self._draw_assignment(time)
        unrandomized = fresh | {"randomized": False}
        if rng.random() < 0.08:
            return "pause", "override", unrandomized | {"offer": rng.choice(["usual", None])}
        if is_active and rng.random() < 0.15:
            offer = rng.choice([name for name in "abc" if name != stored["offer"]])
            return "exclusion", "override", unrandomized | {"offer": offer, "restricted": True}
        if is_active and rng.random() < 0.05:
            return "conflict", "answer", fresh
        if is_active:
            return "repeat", "answer", stored
        key = (experiment.name, unit_id)
        if ttl and key in self._no_offers and self._no_offers[key]["batch"] == fresh["batch"]:
            return "repeated no offer", "answer", self._no_offers[key]
        if rng.random() < 0.12:
            self._no_offers[key] = unrandomized | {"offer": None, "renewal": bool(stored and ttl)}
            return "no offer", "answer", self._no_offers[key]
        case = "assignment"
        if rng.random() < 0.12:
            case, fresh = "randomized no offer", fresh | {"offer": None, "randomized": True}
        if stored and ttl:
            # A store that lost the expired assignment does not mark its successor as a renewal.
            case, fresh = rng.choice(
                [("renewal", unrandomized | {"renewal": True}), ("unmarked renewal", fresh)]
            )
        self._assignments[experiment.name, unit_id] = fresh
        return case, "answer", fresh

    def _draw_assignment(self, time):
        return {
            "v": FORMAT_VERSION,
            "offer": self._rng.choice(["a", "b", "c", "usual"]),
            "probability": 0.25,
            "randomized": self._rng.random() < 0.6,
            "batch": self._get_batch(time),
            "time": time,
            "context": {},
        }

    def _add_platform_impression(self, experiment, unit_id, time):
        assignment = self._draw_assignment(time)
        fields = {"experiment": experiment.name, "unit_id": unit_id, "id": self._create_id()}
        fields |= {"cost": COSTS[assignment["offer"]], "assignment": assignment}
        self._append("platform assignment", "impression", time, fields)

    def _add_impression(self, case, key, time):
        rng, time = self._rng, self._reserve_time(time)
        fields = key | {"batch": self._get_batch(time)}
        if case == "reported cost" or rng.random() < 0.5:
            fields["paid"] = rng.choice([0, rng.randint(1, 99), rng.randint(1, 99)]) / 100
        self._append(case, "impression", time, fields)
        if rng.random() < 0.1:
            self._append("retry", "impression", self._reserve_time(time + 5), fields)

    def _add_conversion(self, ids, visit_time):
        rng = self._rng
        case, delay = rng.choice(
            [
                *[("conversion", rng.randrange(WINDOW))] * 3,
                ("boundary conversion", rng.choice([-61, -60, 0, WINDOW, WINDOW + 1])),
                ("early conversion", -rng.randint(1, 120)),
                ("late conversion", WINDOW + rng.randint(1, WINDOW)),
            ]
        )
        time, cents = visit_time + delay, rng.randint(2, 9999)
        fields = {"unit_id": rng.choice(ids), "goal": "order", "id": self._create_id()}
        if rng.random() < 0.85:
            fields["value"] = cents / 100
        if rng.random() < 0.3:
            fields["order_id"] = self._create_id()
        self._append(case, "conversion", time, fields)
        if rng.random() < 0.15:
            resent = fields | {"unit_id": rng.choice(ids)}
            self._append("resent conversion", "conversion", time + self._draw_delay(), resent)
        if rng.random() < 0.3:
            goal = rng.choice(["signup", "signup", "unrelated"])
            self._append("other goal", "conversion", time + 1, fields | {"goal": goal})
        if rng.random() < 0.3:
            self._add_refunds(ids, fields, cents, time)

    def _add_refunds(self, ids, conversion, cents, conversion_time):
        rng = self._rng
        partial_cents = rng.randint(1, cents - 1)
        case, amounts = rng.choice(
            [
                ("full refund", [None]),
                ("partial refund", [partial_cents]),
                ("refunds that add up", [partial_cents, cents - partial_cents]),
                ("excessive refund", [cents + partial_cents]),
            ]
        )
        for amount in amounts:
            fields = {
                "unit_id": rng.choice(ids),
                "goal": rng.choice(["order", "order", None]),
                "conversion_id": conversion.get(rng.choice(["id", "order_id"]), conversion["id"]),
                "id": self._create_id(),
            }
            if amount is not None:
                fields["value"] = amount / 100
            time = conversion_time + rng.randrange(5 * WINDOW)
            self._append(case, "refund", time, fields)
            if rng.random() < 0.2:
                self._append("retry", "refund", time + 5, fields)

    def _add_alias(self, unit_id, previous_id, time, is_trusted=None):
        if is_trusted is None:
            is_trusted = self._rng.random() < 0.5
        fields = {"unit_id": unit_id, "previous_id": previous_id, "trusted": is_trusted}
        case = "trusted alias" if is_trusted else "public alias"
        self._append(case, "alias", self._reserve_time(time), fields)
        # An allocator may not have the link yet, and then keeps serving two assignments.
        for experiment in EXPERIMENTS if is_trusted and self._rng.random() < 0.7 else []:
            keys = [(experiment.name, unit_id), (experiment.name, previous_id)]
            if stored := [self._assignments[key] for key in keys if key in self._assignments]:
                earliest = min(stored, key=lambda assignment: assignment["time"])
                self._assignments.update(dict.fromkeys(keys, earliest))

    def _append(self, case, record_type, time, fields):
        self.records.append({"type": record_type, "v": FORMAT_VERSION, "time": time} | fields)
        self.cases.append(case)

    def _draw_delay(self):
        rng = self._rng
        return rng.choice([rng.randint(1, WINDOW), WINDOW, rng.randint(WINDOW, 3 * WINDOW)])

    def _reserve_time(self, time):
        """Return the first second from `time` that the current person has not used."""
        while time in self._used_times:
            time += 1
        self._used_times.add(time)
        return time

    def _get_batch(self, time):
        return max(int((time - START_TIME) // self._batch_seconds), 0)

    def _create_id(self):
        return f"e{next(self._serial_numbers)}"


def pack_records(records):
    """Encode `records` for the event log."""
    lines = {IMPRESSIONS_TOPIC: [], CONVERSIONS_TOPIC: []}
    for record in records:
        topic = IMPRESSIONS_TOPIC if "experiment" in record else CONVERSIONS_TOPIC
        lines[topic].append(json.dumps(record) + "\n")
    return [TopicRecord(topic, "".join(texts).encode()) for topic, texts in lines.items() if texts]


def split_deliveries(records, seed, chunk_count=4):
    """Return `records` shuffled, a fifth of them twice, in `chunk_count` chunks of random sizes."""
    rng = Random(seed)
    deliveries = records + rng.choices(records, k=len(records) // 5)
    rng.shuffle(deliveries)
    bounds = [0, *sorted(rng.sample(range(len(deliveries)), chunk_count - 1)), len(deliveries)]
    return [deliveries[start:end] for start, end in pairwise(bounds)]
