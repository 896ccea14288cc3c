import pytest

from leafwise import BadInput, Experiment
from support.paths import ROOT

SPEC_HEADER = "name: x\ngoal: click\n"
MINIMAL_SPEC = SPEC_HEADER + "offers: [a, b]\n"


def parse_spec(text):
    return Experiment.parse(text.encode())


def make_name_list(count):
    return ", ".join(f"v{index}" for index in range(count))


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.yaml")), ids=lambda path: path.name)
def test_example_spec_round_trips_through_json(path):
    experiment = Experiment.load(path)
    assert parse_spec(experiment.model_dump_json()) == experiment


def test_minimal_spec_uses_defaults():
    experiment = parse_spec(MINIMAL_SPEC)
    assert experiment.conversion_values == [1, 1]
    assert experiment.impression_costs == [0, 0]
    assert experiment.gamma == 0.2
    assert (experiment.batches.get_batch_size(0), experiment.batches.count) == (10_000, None)
    assert experiment.window_seconds == 86_400


def test_conversion_value_includes_info_value_unless_ignored():
    text = (
        SPEC_HEADER + "offers: [{name: a, gross_profit: -0.84, lifetime_value: 2, info_value: 10}]"
    )
    [offer] = parse_spec(text).offers
    assert offer.get_conversion_value() == pytest.approx(19.16)
    assert offer.get_conversion_value(ignore_info_value=True) == pytest.approx(1.16)


def test_guardrail_goal_joins_secondary_goals():
    text = MINIMAL_SPEC + "secondary_goals: [Refund]\nguardrails: [{goal: spam}, {goal: refund}]"
    experiment = parse_spec(text)
    assert experiment.secondary_goals == ("Refund", "spam")
    assert parse_spec(experiment.to_stored_json()) == experiment


def test_ambiguous_yaml_scalars_stay_strings():
    [covariate] = parse_spec(
        MINIMAL_SPEC + "covariates: [{name: c, levels: [no, 01234, 9:30, 1]}]"
    ).covariates
    assert covariate.levels == ("no", "01234", "9:30", "1")


@pytest.mark.parametrize(
    ("groups", "raw", "level"),
    [
        ("us_census_division", " ca", "Pacific"),
        ("us_census_division", "New York", "Middle Atlantic"),
        ("{west: [CA, OR], east: [NY]}", "or", "west"),
        ("{CA: west, NY: east}", "NY", "east"),
        ("{CA: west, NY: east}", "TX", None),
    ],
)
def test_groups_map_raw_values_to_levels(groups, raw, level):
    [covariate] = parse_spec(
        MINIMAL_SPEC + f"covariates: [{{name: state, groups: {groups}}}]"
    ).covariates
    assert covariate.parse_value(raw) == level


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "a spec is a set of fields"),
        (SPEC_HEADER, "offers: is required; add it"),
        (MINIMAL_SPEC + "gama: 0.1", "unknown field 'gama': did you mean 'gamma'?"),
        (MINIMAL_SPEC + "gamma: 20", "gamma: must be less than or equal to 1, not 20"),
        (MINIMAL_SPEC + "goal: buy", "line 4: 'goal' is given twice"),
        (
            MINIMAL_SPEC + "window: 30",
            "window: '30' is not a duration; write a number above 0 and s, m, h",
        ),
        (MINIMAL_SPEC + "batches: {size: 0}", "batches.size: must be an integer above 0"),
        (MINIMAL_SPEC + "contrasts: [[a, z]]", "contrasts[0]: x has no offer 'z'"),
        (MINIMAL_SPEC + "columns: {ofer: Ad}", "did you mean 'offer'?"),
        (MINIMAL_SPEC + "model: cart\nloss: [[0, 1], [1, 0]]", "loss: must be 3 × 3"),
        (MINIMAL_SPEC + "covariates: [{name: c}]", "covariates[0]: give `levels: [a, b]`"),
        (
            MINIMAL_SPEC + f"covariates: [{{name: c, levels: [{make_name_list(257)}]}}]",
            "more than 256",
        ),
        (
            MINIMAL_SPEC
            + f"model: cart\ncovariates: [{{name: c, levels: [{make_name_list(20)}]}}]",
            "at most 19",
        ),
        (SPEC_HEADER + "offers: [{name: a, margin: 30}]", "not 30; write 0.3 for 30%"),
        (SPEC_HEADER + "offers: [{name: a, margin: 30%}]", "offers[0].margin: must be a share"),
        (MINIMAL_SPEC + "value_cap: -1", "value_cap: must be a number above 0, or `none`"),
        (MINIMAL_SPEC + "guardrails: [{goal: Click}]", "guardrails[0].goal: 'Click' is the exp"),
        (MINIMAL_SPEC + "guardrails: [{goal: spend}]", "guardrails[0].goal: 'spend' is already"),
        (MINIMAL_SPEC + "guardrails: [{goal: u}, {goal: U}]", "the goal 'U' is listed twice"),
        (MINIMAL_SPEC + "guardrails: [{goal: u, max_increase: 2}]", "not 2; write 0.002"),
        (MINIMAL_SPEC + "guardrails: [{goal: u, max_increase: 2%}]", "not '2%'; write 0.002"),
        (
            MINIMAL_SPEC + f"secondary_goals: [{make_name_list(10)}]\nguardrails: [{{goal: w}}]",
            "at most 10 goals, not 11",
        ),
        (SPEC_HEADER + "offers: [a, A]", "offers: the offer 'A' is listed twice"),
        (SPEC_HEADER + "offers: [a, {name: b, valeu: 2}]", "offers[1]: unknown field 'valeu'"),
        (SPEC_HEADER + "offers: [{name: a, value: -1}]", "must be above 0"),
        (SPEC_HEADER + f"offers: [{make_name_list(101)}]", "100 offers, not 101"),
        (SPEC_HEADER + "offers:\n\t- a", "not valid YAML: line 4"),
        (MINIMAL_SPEC + "a: &a [*a]", "nested more than 32 deep"),
        (MINIMAL_SPEC + "a: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
    ids=lambda value: value[-30:],
)
def test_validation_error_names_field_and_remedy(text, expected_message):
    with pytest.raises(BadInput) as exc_info:
        parse_spec(text)
    assert expected_message in str(exc_info.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_parse_accepts_windows_encodings(encoding):
    text = SPEC_HEADER + "offers: [café, b]\n"
    assert Experiment.parse(text.replace("\n", "\r\n").encode(encoding)) == parse_spec(text)


def test_no_break_space_matches_in_names_and_fails_in_syntax():
    assert parse_spec(SPEC_HEADER + "offers: [a, free\xa0gift]").get_offer_index("Free gift") == 1
    with pytest.raises(BadInput, match="no-break spaces"):
        parse_spec("name:\xa0x\ngoal: y\noffers: [a]")


def test_planned_randomized_units_exclude_the_no_offer_arm():
    spec = {"name": "x", "goal": "order", "offers": ["a", "b", "c"], "measure_no_offer": True}
    experiment = Experiment.from_dict(spec | {"batches": {"size": 1000, "count": 6}})
    assert experiment.compute_planned_randomized_units() == pytest.approx([500] * 3)
