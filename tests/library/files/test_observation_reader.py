"""Row selection, cell parsing and row validation, with their notes and errors."""

import numpy as np
import pytest

from leafwise.core.errors import BadInput
from support.history_files import read_content

UNIT_HEADER = "offer,converted"
GROUP_HEADER = "offer,impressions,conversions"


def test_error_line_number_counts_titles_and_quoted_newlines():
    text = f'Report\n\n{UNIT_HEADER},ad\nplain,1,"two\nlines"\n\nplian,0,\n'
    with pytest.raises(BadInput, match=r"line 7, column 'offer'.*'plian'; did you mean 'plain'"):
        read_content(text)


def test_each_skipped_row_has_note():
    assert read_content(
        f"Report\n{UNIT_HEADER}\nplain,1\n\n,37\n{UNIT_HEADER}\nTotal,1\n"
    ).notes == (
        "Read 1 row, one per unit: 1 unit and 1 conversion.",
        "Left out 1 line above the header, such as 'Report'.",
        "Left out 1 row (line 7) of totals.",
        "Left out 1 row (line 4) with nothing to read.",
        "Left out 1 row (line 6) repeating the header.",
        "Left out 1 row (line 5) with a blank offer and no valid outcome.",
    )


def test_spec_names_are_not_totals_or_blanks():
    covariates = [{"name": "region", "levels": ["NA", "Total"]}]
    text = f"{GROUP_HEADER},region\nTotal,5,1,NA\n--,5,1,Total\n"
    history = read_content(text, offers=["Total", "--"], covariates=covariates)
    assert history.offer.tolist() == [0, 1]
    assert history.covariates.tolist() == [[0], [1]]


def test_offer_with_total_prefix_is_rejected():
    with pytest.raises(BadInput, match="no offer 'Total Care'"):
        read_content(f"{GROUP_HEADER}\nTotal Care,5,1\n")


def test_boolean_spellings_are_parsed():
    spellings = ["yes", "TRUE", "1", "1.0", "Y", "No", "false", "0.0", ""]
    history = read_content(
        f"{UNIT_HEADER},randomized\n" + "".join(f"plain,{cell},{cell}\n" for cell in spellings)
    )
    assert history.conversions.tolist() == history.randomized.tolist() == [1] * 5 + [0] * 4


def test_numeric_names_match_with_zero_fraction():
    covariates = [{"name": "kids", "levels": [0, 1, 2]}]
    history = read_content(
        f"{UNIT_HEADER},kids\n7.0,1,2.0\n", offers=["3", "7"], covariates=covariates
    )
    assert (history.offer.tolist(), history.covariates.tolist()) == ([1], [[2]])


def test_unknown_covariate_value_becomes_missing():
    covariates = [{"name": "region", "levels": ["north"]}, {"name": "age", "type": "number"}]
    history = read_content(f"{UNIT_HEADER},region,age\nplain,1,Mars,old\n", covariates=covariates)
    assert np.isnan(history.covariates).tolist() == [[True, True]]
    assert "'Mars'" in history.notes[1]
    assert "'old'" in history.notes[2]


def test_duplicate_unit_is_rejected_only_within_batch():
    text = f"{UNIT_HEADER},Unit ID,batch\nplain,1,u1,0\nplain,0,u1,1\nplain,0,,1\nplain,0,,1\n"
    assert read_content(text).batch.tolist() == [0, 1, 1, 1]
    with pytest.raises(BadInput, match=r"line 6.*'u1' is also on line 3"):
        read_content(text + "café,0,u1,1\n")


def test_excess_conversions_and_value_are_capped():
    history = read_content(f"{GROUP_HEADER},value\nplain,2,8,40\nplain,9,1.5,3\ncafé,0,1,5\n")
    assert history.conversions.tolist() == [2, 1.5, 0]
    assert history.value.tolist() == [10, 3, 0]
    assert "in 2 rows (lines 2, 4), leaving out 7 conversions" in history.notes[-1]


def test_orphan_conversion_moves_to_largest_row():
    history = read_content(
        f"{GROUP_HEADER},value\nplain,90,1,3\nplain,0,1,4\nplain,5,0,\ncafé,500,0,\n"
    )
    assert history.conversions.tolist() == [2, 0, 0, 0]
    assert history.value.tolist() == [7, 0, 0, 0]
    assert "Moved 1 conversion from 1 row (line 3)" in history.notes[-1]


def test_value_requires_conversion_and_is_missing_where_blank():
    history = read_content(f"{UNIT_HEADER},value\ncafé,1,\ncafé,1,9\ncafé,0,9\ncafé,1,0\n")
    assert history.value.tolist() == [0, 9, 0, 0]
    assert history.valued_conversions.tolist() == [0, 1, 0, 1]


def test_blank_probability_column_is_ignored():
    assert read_content(f"{UNIT_HEADER},probability\nplain,1,\n").probability is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{UNIT_HEADER}\nplain,2", "'converted': '2' is neither yes nor no"),
        (f"{GROUP_HEADER}\nplain,many,1", "'impressions': 'many' is not a number"),
        (f"{GROUP_HEADER}\nplain,2.5,1", "'impressions': '2.5' is not an integer"),
        (f"{GROUP_HEADER}\nplain,9,-1", "'conversions': '-1' is below 0"),
        (f"{GROUP_HEADER}\nplain,9,5%", "'conversions': '5%' is not a number"),
        (f"{UNIT_HEADER},spend\nplain,1,1e13", "'spend': '1e13' is above"),
        (f"{UNIT_HEADER},spend\nplain,1,inf", "'spend': 'inf' is not a number"),
        (f"{UNIT_HEADER},batch\nplain,1,2027-01-05", "'batch': '2027-01-05' is not a batch number"),
        (f"{UNIT_HEADER},probability\nplain,1,0", "'probability': '0' is not a probability"),
        (
            f"{UNIT_HEADER},probability\nplain,1,\nplain,1,1",
            "'probability': a blank is not a probability",
        ),
    ],
)
def test_invalid_cell_error_names_line_column_and_value(text, message):
    with pytest.raises(BadInput, match=f"line 2, column {message}"):
        read_content(text)


@pytest.mark.parametrize(
    ("devices", "expected_units"),
    [("Total,10 x,6 y,4", 10), ("All,10 x,6 y,4", 10), ("All,7 x,6 y,4", 17), ("All,7", 7)],
)
def test_subtotal_in_any_column_is_skipped(devices, expected_units):
    rows = "".join(f"plain,{device},0\n" for device in devices.split())
    assert (
        read_content(f"offer,device,impressions,conversions\n{rows}").units.sum() == expected_units
    )


def test_range_level_matches_any_dash_style():
    text = 'offer\tage\tad\tconverted\nplain\t25 - 34\t"red" shoes\t1\nplain\t35–44\tx\t0\n'
    history = read_content(text, covariates=[{"name": "age", "levels": ["25-34", "35-44"]}])
    assert history.covariates.tolist() == [[0], [1]]


def test_units_with_no_offer_keep_outcomes_without_probability():
    text = (
        "unit_id,offer,converted,value,left\n1,plain,1,5,0\n2,,1,30,1\n3,,0,,0\nFrom the CRM,,,,\n"
    )
    history = read_content(text, secondary_goals=["left"])
    assert history.no_offer.value.tolist() == [30, 0]
    assert history.no_offer.secondary["left"].tolist() == [1, 0]
    assert history.notes == (
        "Read 3 rows, one per unit: 3 units and 2 conversions.",
        "Left out 1 row (line 5) with a blank offer and no valid outcome.",
    )
