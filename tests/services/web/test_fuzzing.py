"""Fuzz tests: any input is accepted or rejected, and never causes a crash."""

import json
import subprocess
import sys
from pathlib import Path

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from leafwise import BadInput, Experiment, Policy
from leafwise.experiment import Covariate, Offer
from leafwise.planning.plan import build_plan
from leafwise.segmentation.segments import Segmentation
from support.api_client import DEFAULT_SPEC

deterministic_settings = settings(
    derandomize=True, deadline=None, max_examples=300, suppress_health_check=list(HealthCheck)
)
words = st.sampled_from(
    ["a", "trial", "click", "1h", "best_offer", "cart", "number", "name", "total", "size", ""]
)
scalars = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.floats(0, 1)
    | words
    | st.text(max_size=5)
)
json_values = st.recursive(
    scalars,
    lambda children: st.lists(children, max_size=3) | st.dictionaries(words, children, max_size=3),
    max_leaves=6,
)


def generate_field_values(fields):
    return st.dictionaries(st.sampled_from(list(fields)), json_values, max_size=2)


@deterministic_settings
@given(
    generate_field_values(Experiment.model_fields),
    generate_field_values(Offer.model_fields),
    generate_field_values(Covariate.model_fields),
    st.integers(0, 2),
)
def test_accepted_spec_round_trips_and_serves(
    experiment_fields, offer_fields, covariate_fields, change_index
):
    changes = (
        experiment_fields,
        {"offers": [{"name": "a"} | offer_fields, "b"]},
        {"covariates": [{"name": "x", "levels": [1, 2]} | covariate_fields]},
    )
    try:
        experiment = Experiment.parse(
            json.dumps(DEFAULT_SPEC | {"name": "n"} | changes[change_index]).encode()
        )
    except BadInput:
        return
    assert Experiment.parse(experiment.model_dump_json().encode()) == experiment
    policy = Policy(experiment, Segmentation.create_uniform_prior(experiment), batch=0, salt="")
    assert 0 < Policy.from_json(policy.to_json()).decide({}).probability <= 1
    assert sum(row.units for row in build_plan(policy, 100).rows) == 100


@deterministic_settings
@given(st.binary(max_size=30) | st.text("{}[]:,-&*!|>%'\"#? \n\tab1", max_size=30).map(str.encode))
def test_arbitrary_text_parses_or_raises_bad_input(text):
    try:
        assert Experiment.parse(b"name: n\ngoal: g\noffers: [a]\n" + text).offers
    except BadInput as error:
        assert str(error)  # noqa: PT017


def test_event_counts_sum_to_received(api):
    api.apply_spec()
    base_events = [
        {"type": "conversion", "goal": "click"},
        {"type": "impression", "experiment": "trial"},
    ]
    fields = (
        "type",
        "unit_id",
        "goal",
        "time",
        "timestamp",
        "value",
        "revenue",
        "order_id",
        "id",
        "cost",
        "offer",
        "context",
        "probability",
    )
    events = st.builds(
        lambda base, change: {"unit_id": "u"} | base | change,
        st.sampled_from(base_events),
        generate_field_values(fields),
    )
    sent_items = []

    @deterministic_settings
    @given(st.lists(events | json_values, max_size=4))
    def send_events(items):
        receipt = api.http.post("/v1/events", content=json.dumps(items)).json()
        assert receipt["accepted"] + len(receipt["rejected"]) == len(items)
        sent_items.extend(items)

    send_events()
    api.advance_past_window()
    counts = api.get_report()["events"]
    assert counts.pop("received") == sum(counts.values()) == len(sent_items)


def test_schemathesis_finds_no_server_error(api, tmp_path):
    api.apply_spec()
    api.run_batch_with_winner("a")
    (tmp_path / "schemathesis.toml").write_text('[parameters]\n"path.name" = "trial"\n')
    flags = ["--checks", "not_a_server_error", "--max-examples", "15", "--seed", "1"]
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{api.url}/openapi.json"]
    phases = ["--phases", "examples,coverage,fuzzing", "--suppress-health-check", "all"]
    result = subprocess.run(
        [*command, *flags, *phases],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        env={"no_proxy": "*"},
    )
    assert result.returncode == 0, result.stdout[-4000:]
    assert api.get_report()["units"] > 600
