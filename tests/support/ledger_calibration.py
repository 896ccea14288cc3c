"""Traffic that returns and logs in under the null hypothesis, counted by the real ledger.

Many replications share one experiment, with the replication as a covariate.
`benchmarks/calibration.py` runs these at full size.
"""

from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from msgspec import Raw

from leafwise import Experiment
from leafwise.core.persistence import FORMAT_VERSION
from leafwise.reporting import checks
from leafwise.reporting.dataset import AnalysisDataset
from leafwise.reporting.effects import estimate_average_effects
from leafwise_services.backends.sqlite.event_log import SqliteLog
from leafwise_services.contracts.event_records import (
    CONVERSIONS_TOPIC,
    IMPRESSIONS_TOPIC,
    AliasRecord,
    Assignment,
    ConversionRecord,
    DecisionRecord,
    pack_events,
)
from leafwise_services.ledger import Ledger
from support.calibration import find_report_errors

START_TIME = 1_800_000_000.0
WINDOW_SECONDS = 3600.0
BATCH_SECONDS = 10 * WINDOW_SECONDS
UNIT_COUNT = 400
RATE = 0.2
COST = 0.03
GAMMA = 0.5
EXPLOIT_PROBABILITY = 0.8  # of the offer with the index of the unit's level of `p`, in batch 1
OFFERS = ("a", "b")
LEVELS = ("no", "yes")
SPEC = {
    "name": "null",
    "goal": "y",
    "offers": OFFERS,
    "window": "1h",
    "model": "cart",  # the quickest to fit
    "gamma": GAMMA,
    "batches": {"size": UNIT_COUNT // 2, "count": 2},
    "covariates": [{"name": "p", "levels": LEVELS}],
}


class Traffic:
    """The log records of replications of a campaign with two batches and a fixed policy."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.decisions, self.events = [], []
        self.replication = 0

    def draw_assignment(self, time, level):
        batch = get_batch(time)
        is_randomized = batch == 0 or self.rng.random() < GAMMA
        is_favored = self.rng.random() < (0.5 if is_randomized else EXPLOIT_PROBABILITY)
        favored_probability = GAMMA / 2 + (1 - GAMMA) * EXPLOIT_PROBABILITY if batch else 0.5
        return Assignment(
            format_version=FORMAT_VERSION,
            offer=OFFERS[level if is_favored else 1 - level],
            probability=favored_probability if is_favored else 1 - favored_probability,
            randomized=is_randomized,
            batch=batch,
            time=time,
            context=Raw(f'{{"p":"{LEVELS[level]}","replication":{self.replication}}}'),
        )

    def generate_sticky_units(self):
        """Yield the id and the assignment of each unit of the current replication."""
        for index in range(UNIT_COUNT):
            time = START_TIME + 2 * BATCH_SECONDS * self.rng.random()
            yield f"{self.replication}-{index}", self.draw_assignment(time, index % 2)

    def draw_time(self, assignment, period=0):
        """Return a time in the window with the index `period` after `assignment`."""
        return assignment.time + WINDOW_SECONDS * (period + self.rng.random())

    def add_decision(self, unit_id, assignment, time, cost=COST, *, is_exposed=True):
        decision_id = str(len(self.decisions))
        self.decisions.append(
            DecisionRecord(
                format_version=FORMAT_VERSION,
                experiment=SPEC["name"],
                unit_id=unit_id,
                id=decision_id,
                time=time,
                is_exposed=is_exposed,
                cost=cost,
                assignment=assignment,
                open_batch=get_batch(time),
            )
        )

    def add_conversion(self, unit_id, time):
        event_id, amount = str(len(self.events)), round(self.rng.lognormal(3, 0.5), 2)
        self.events.append(
            ConversionRecord(FORMAT_VERSION, unit_id, SPEC["goal"], event_id, time, amount)
        )


def get_batch(time):
    return int(time >= START_TIME + BATCH_SECONDS)


def add_returning_units(traffic):
    """Offer b brings units back more often, without changing their first window's outcome.

    Its impressions are cheaper, so that the first window's expected spend is `COST` on each offer.
    """
    rng = traffic.rng
    for unit_id, assignment in traffic.generate_sticky_units():
        return_probability = 0.6 if assignment.offer == "b" else 0.1
        cost = COST / (1 + return_probability)
        traffic.add_decision(unit_id, assignment, assignment.time, cost)
        for period in (0, 1):
            if rng.random() < return_probability:
                time = traffic.draw_time(assignment, period)
                traffic.add_decision(unit_id, assignment, time, cost)
        if rng.random() < RATE:
            traffic.add_conversion(unit_id, traffic.draw_time(assignment))
            if rng.random() < 0.2:
                traffic.add_conversion(unit_id, traffic.draw_time(assignment, 1))


def add_units_that_log_in(traffic):
    """Offer b makes more units log in. They then buy, and return, under their user id."""
    rng = traffic.rng
    for unit_id, assignment in traffic.generate_sticky_units():
        traffic.add_decision(unit_id, assignment, assignment.time)
        buyer_id = unit_id
        if rng.random() < (0.6 if assignment.offer == "b" else 0.1):
            buyer_id, is_trusted = f"user-{unit_id}", rng.random() < 0.5
            time = traffic.draw_time(assignment)
            traffic.events.append(AliasRecord(FORMAT_VERSION, buyer_id, unit_id, time, is_trusted))
            if rng.random() < 0.7:
                traffic.add_decision(buyer_id, assignment, traffic.draw_time(assignment, 1))
        if rng.random() < RATE:
            traffic.add_conversion(buyer_id, traffic.draw_time(assignment))


def add_unsticky_units(draw_visit_counts, traffic):
    """Each decision is drawn afresh. Units differ in their rates and effects, which average 0.

    A unit's exposure rate also depends on the offer, and offer a makes some units leave for good.
    """
    rng = traffic.rng
    for index, visit_count in enumerate(draw_visit_counts(rng)):
        unit_id, level = f"{traffic.replication}-{index}", int(rng.random() < 0.5)
        base_rate = RATE / 0.8 * (0.5 + rng.random())
        effect, exposure_effect = 2 * rng.random() - 1, 0.4 * rng.random() - 0.2
        for fraction in sorted(rng.random(visit_count).tolist()):
            time = START_TIME + 2 * BATCH_SECONDS * fraction
            assignment = traffic.draw_assignment(time, level)
            sign = 1 if assignment.offer == "b" else -1
            is_exposed = rng.random() < 0.8 + sign * exposure_effect
            traffic.add_decision(unit_id, assignment, time, COST / 0.8, is_exposed=is_exposed)
            if is_exposed and rng.random() < base_rate * (1 + sign * effect):
                traffic.add_conversion(unit_id, time + 0.001)
            if assignment.offer == "a" and rng.random() < 0.005:
                break


def draw_skewed_visit_counts(rng):
    return np.ceil(rng.lognormal(0.7, 1.4, 100)).astype(int).tolist()


def draw_few_heavy_visit_counts(rng):
    return [100, 100, 100, *rng.geometric(0.5, 150).tolist()]


# By name: the `assignment_ttl`, and the function that adds one replication to a `Traffic`.
LEDGER_CASES = {
    "returns": ("30d", add_returning_units),
    "logins": ("30d", add_units_that_log_in),
    "heavy users": ("0s", partial(add_unsticky_units, draw_skewed_visit_counts)),
    "three heavy users": ("0s", partial(add_unsticky_units, draw_few_heavy_visit_counts)),
}


def query_ledger_counts(experiment, traffic):
    """Append `traffic` to a new log, and return a ledger's counts once every trial is mature."""
    with TemporaryDirectory() as directory, closing(SqliteLog(Path(directory, "log"))) as log:
        log.append(pack_events(IMPRESSIONS_TOPIC, traffic.decisions))
        log.append(pack_events(CONVERSIONS_TOPIC, traffic.events))
        with closing(Ledger(Path(directory, "ledger"), log)) as ledger:
            ledger.consume_log()
            with ledger.open_snapshot() as snapshot:
                as_of = START_TIME + 3 * BATCH_SECONDS
                return snapshot.query_trials(experiment, as_of).to_counts()


def generate_datasets(case_name, replication_count, seed):
    """Yield the `AnalysisDataset` of each replication of a case of `LEDGER_CASES`."""
    assignment_ttl, add_replication = LEDGER_CASES[case_name]
    traffic = Traffic(seed)
    for replication in range(replication_count):
        traffic.replication = replication
        add_replication(traffic)
    spec = SPEC | {"assignment_ttl": assignment_ttl, "cost": COST}
    covariates = [*SPEC["covariates"], {"name": "replication", "type": "number"}]
    counts = query_ledger_counts(Experiment.from_dict(spec | {"covariates": covariates}), traffic)
    replications = counts.covariates[:, -1]
    counts = replace(counts, covariates=counts.covariates[:, :-1])
    experiment = Experiment.from_dict(spec)
    for replication in range(replication_count):
        yield AnalysisDataset(experiment, counts.filter_rows(replications == replication))


def find_ledger_errors(case_name, replication_count, seed):
    """Return the errors of each replication, in the form of `find_errors`."""
    results = []
    for dataset in generate_datasets(case_name, replication_count, seed):
        errors = find_report_errors(dataset, RATE - COST)
        for check in (
            checks.check_sample_ratio(dataset),
            checks.check_covariate_balance(dataset),
            checks.check_drift(dataset),
            checks.check_exposure_rates(dataset),
        ):
            is_rejected = None if check.p_value is None else check.p_value <= 0.05
            errors[f"Check {check.name}: p-value under 5%"] = is_rejected
        errors["Naive: Fisher's test on all trials"] = compute_naive_p_value(dataset) <= 0.05
        results.append(errors)
    return results


def compute_naive_p_value(dataset):
    """Test the rates as if the trials were independent and all randomized."""
    trials = dataset.raw_trials
    trials = replace(trials, cluster=None, randomized=np.ones_like(trials.randomized))
    [effect] = estimate_average_effects(dataset.experiment, trials, "rate", final=True)
    return effect.p_value
