"""A reduced run of `benchmarks/calibration.py`."""

import pytest
from scipy.stats import binom

from leafwise.reporting.effects import estimate_average_effects
from support.calibration import CASES, compute_error_rates, find_errors
from support.ledger_calibration import LEDGER_CASES, compute_naive_p_value, generate_datasets

CAMPAIGN_COUNT = 20
REPLICATION_COUNT = 50


@pytest.fixture(scope="module")
def results_by_case():
    return {
        name: [
            find_errors(case, 10**6 + CAMPAIGN_COUNT * index + seed)
            for seed in range(CAMPAIGN_COUNT)
        ]
        for index, (name, case) in enumerate(CASES.items())
    }


def test_error_rates_do_not_exceed_nominal_level(results_by_case):
    tables = [compute_error_rates(case_results) for case_results in results_by_case.values()]
    for name in {name for table in tables for name in table if not name.startswith("Naive")}:
        cells = [table[name] for table in tables if name in table and table[name][1]]
        error_count = sum(rate * count for rate, count in cells)
        campaign_count = sum(count for _, count in cells)
        assert campaign_count >= 3 * CAMPAIGN_COUNT, name
        assert round(error_count) <= binom.isf(0.001, campaign_count, 0.05), name


def test_naive_fisher_test_exceeds_nominal_level(results_by_case):
    rate, campaign_count = compute_error_rates(results_by_case["repeats"])[
        "Naive: Fisher's test on all rows"
    ]
    assert rate * campaign_count > binom.isf(0.001, campaign_count, 0.05)


@pytest.mark.parametrize("case_name", LEDGER_CASES)
def test_ledger_observations_keep_nominal_level_where_trials_do_not(case_name):
    rejection_count = naive_rejection_count = 0
    for dataset in generate_datasets(case_name, REPLICATION_COUNT, seed=10**6):
        [effect] = estimate_average_effects(
            dataset.experiment, dataset.observations, "rate", final=True
        )
        rejection_count += effect.significant
        naive_rejection_count += compute_naive_p_value(dataset) <= 0.05
    assert rejection_count <= binom.isf(0.01, REPLICATION_COUNT, 0.05) < naive_rejection_count
