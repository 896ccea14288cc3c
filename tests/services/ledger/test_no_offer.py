"""No offer as a measured arm: its assignments, its conversions and its trials in a fit."""

import numpy as np
import pytest

from leafwise import Experiment
from leafwise_services.contracts.event_records import ConversionRecord
from support.api_client import make_unit_ids
from support.ledgers import make_decision, open_snapshot


def test_randomized_no_offer_is_sticky_and_other_lasts_one_batch(api):
    api.apply_spec(cost=5, gamma=0.5, measure_no_offer=True)
    api.run_batch_with_winner("a", "first", unit_count=60)
    unit_ids = make_unit_ids(200)
    decisions = dict(zip(unit_ids, api.decide_many(unit_ids), strict=True))
    sticky_ids, other_ids = (
        [id_ for id_, d in decisions.items() if d["offer"] is None and d["randomized"] == flag]
        for flag in (True, False)
    )
    assert min(len(sticky_ids), len(other_ids)) > 10
    before = api.get_report()["events"]["accepted"]
    api.send_conversions(sticky_ids + other_ids, id="order")
    api.send_events(
        {"type": "refund", "unit_id": sticky_ids[0], "conversion_id": "order"},
        {"type": "refund", "unit_id": other_ids[0], "conversion_id": "order"},
    )
    assert api.close_batch()["batch"] == 2
    report = api.get_report()
    assert report["events"]["accepted"] == report["events"]["received"]
    assert report["events"]["accepted"] - before == len(sticky_ids + other_ids) + 2
    assert report["no_offer_outcomes"]["conversions"] == len(sticky_ids + other_ids) - 2
    assert api.decide_many(sticky_ids) == [decisions[unit_id] for unit_id in sticky_ids]
    assert {decision["batch"] for decision in api.decide_many(other_ids)} == {2}


@pytest.mark.parametrize(("return_time", "measured_count"), [(1000.0, 50), (5000.0, 150)])
def test_fit_omits_no_offer_trials_that_later_batches_cut_short(
    tmp_path, return_time, measured_count
):
    experiment = Experiment.from_dict(
        {"name": "x", "goal": "order", "offers": ["a", "b"], "window": "1h"}
    )
    decisions = [make_decision(unit_id, None, 0.0) for unit_id in make_unit_ids(50, "arm")]
    decisions += [make_decision(id_, None, 0.0, randomized=False) for id_ in make_unit_ids(100)]
    decisions += [make_decision(id_, "a", return_time, batch=1) for id_ in make_unit_ids(30)]
    conversions = [ConversionRecord(2, id_, "order", "c", 2000.0) for id_ in make_unit_ids(40)]
    with open_snapshot(tmp_path, decisions, conversions) as snapshot:
        counts = snapshot.query_training_trials(experiment, 1e6).to_counts()
    is_no_offer = counts.offer == experiment.no_offer_index
    assert counts.conversions.sum() == 40
    assert counts.conversions @ is_no_offer == (10 if return_time < 2000 else 40)
    assert counts.units @ is_no_offer == 150
    assert counts.units @ (is_no_offer & ~np.isnan(counts.probability)) == measured_count
