"""Terminal output for simulations, power analyses and fitted priors."""

import sys
from typing import TYPE_CHECKING

import numpy as np

from leafwise.tabular.diagnostics import format_count
from leafwise_services.cli.output import terminal

if TYPE_CHECKING:
    from leafwise.files.past_experiments import FittedPrior
    from leafwise.simulation.design_scenarios import DesignComparisons
    from leafwise.simulation.method_comparison import (
        MeanWithInterval,
        MethodComparison,
        MethodComparisons,
    )
    from leafwise.statistics.power import PowerAnalysis, TreatmentPower


def show_method_comparisons(simulation: MethodComparisons) -> None:
    for market in simulation.markets:
        _show_method_comparison(market)
    terminal.console.print(
        "\nProfit is per unit, in money and net of costs. Regret is the profit forgone, with any "
        "info_value, as a share of what an A/B test (uniform) forgoes. It includes batch 0 and the "
        "uniform exploration sample. ± spans the 95% interval of the mean."
    )


def _show_method_comparison(market: MethodComparison) -> None:
    baseline_money = market.baseline_money_per_unit

    def format_profit(profit: MeanWithInterval, baseline: float = 0.0) -> str:
        mean, margin = profit.mean - baseline, round(profit.high - profit.mean, 12)
        # A margin beyond the mean's last digit would only widen the column.
        return f"{mean:.4g} ± {margin if margin > 1e-4 * abs(mean) else 0:.2g}"

    methods = market.methods
    columns = {
        "method": ["(knowing every rate)", *(method.name for method in methods)],
        f"profit over {market.baseline}": [
            f"{market.best_money_per_unit - baseline_money:.4g}",
            *(format_profit(method.money_per_unit, baseline_money) for method in methods),
        ],
    }
    if any(method.profit_per_unit != method.money_per_unit for method in methods):
        columns["total with info_value"] = [
            f"{market.best_profit_per_unit:.4g}",
            *(format_profit(method.profit_per_unit) for method in methods),
        ]
    regrets = (method.regret for method in methods)
    columns["regret"] = [
        "0%",
        *(f"{r.mean:.1%} ± {r.high - r.mean:.1%}" if r else "-" for r in regrets),
    ]
    columns["segments"] = ["", *(f"{method.segments:.1f}" for method in methods)]
    title = f"{market.market}: {market.runs} runs of {market.units:,} units"
    terminal.show_table(title, list(columns), zip(*columns.values(), strict=True))


def show_design_comparisons(comparisons: DesignComparisons) -> None:
    for comparison in comparisons.markets:
        title = (
            f"{comparison.market}: regret by the number of batches, over {comparison.runs:,} runs"
        )
        header = ["design", *map(str, comparison.batches), "±", "right"]
        rows = (
            [
                design.name,
                *(f"{regret.mean:.3g}" for regret in design.regret),
                f"{design.regret[-1].high - design.regret[-1].mean:.1g}",
                f"{design.right[-1]:.0%}",
            ]
            for design in comparison.designs
        )
        terminal.show_table(title, header, rows)
    terminal.console.print(
        "\nRegret is the best offer's profit per unit minus the selected offer's, with any "
        "info_value. For the longest campaign, ± spans its 95% interval, and `right` is how often "
        "the best offer was selected."
    )


def show_power_analysis(result: PowerAnalysis) -> None:
    def format_row(treatment: TreatmentPower) -> list[str]:
        power = "-" if treatment.power is None else f"{treatment.power:.1%}"
        return [
            treatment.name,
            f"{treatment.rate:.3%}",
            *([f"{treatment.mean - result.baseline_mean:+.4g}"] if result.amount else []),
            power,
            f"{treatment.units_needed:,}" if treatment.units_needed else "-",
        ]

    target_label = f"{result.wanted_power:.0%} power"
    baseline_rate = result.baseline_rate
    test_name = "Fisher's two-sided test"
    if result.amount:
        test_name = f"The two-sided test of {result.outcome} per unit"
    size_clause = f", with {result.units:,} randomized units" if result.units else ""
    terminal.console.print(
        f"{test_name} at {100 * result.alpha:g}%, "
        f"against {result.baseline} at {baseline_rate:.3%}{size_clause}."
    )
    if result.amount:
        terminal.console.print(
            f"Its conversions have a mean amount of {result.amount:,.2f}, "
            f"with a standard deviation of {result.amount_sd:,.2f}."
        )
    if result.rivals:
        header = ["offer", "rate", "power", f"units on each for {target_label}"]
        if result.amount:
            header.insert(2, f"{result.outcome} over {result.baseline}")
        terminal.show_table("The rates that you gave", header, map(format_row, result.rivals))
    changes = (("rise", result.smallest_rise, 1), ("fall", result.smallest_fall, -1))
    rows = [
        [
            name,
            f"{100 * change:.3g}",
            f"{change / baseline_rate:.0%}",
            f"{baseline_rate + sign * change:.3%}",
        ]
        for name, change, sign in changes
        if change
    ]
    if rows:
        terminal.show_table(
            f"The smallest change{' in rate' if result.amount else ''} with {target_label}",
            ["", "points", "relative", "to"],
            rows,
        )
    if result.curve:
        curve = (
            [f"{point.rate:.3%}", f"{point.power:4.0%} " + "█" * round(40 * point.power)]
            for point in result.curve
        )
        terminal.show_table(
            "Power curve", ["other rate", "power"], list(curve)[::2], text_column_count=2
        )


def show_fitted_prior(fitted: FittedPrior) -> None:
    """Print `fitted` to standard output as YAML that can be appended to a spec."""
    print(*fitted.notes, sep="\n", file=sys.stderr)
    print(f"# From {format_count(fitted.experiments, 'past experiment')}")
    if fitted.outcome == "value":
        print("outcome: value")
    mean, sd = (
        np.format_float_positional(value, trim="-")
        for value in (fitted.prior.mean, fitted.prior.sd)
    )
    print(f"prior:\n  mean: {mean}\n  sd: {sd}")
