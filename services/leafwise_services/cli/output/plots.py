"""Plots of simulation results and power curves."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from leafwise.core.errors import BadInput

if TYPE_CHECKING:
    from leafwise.simulation.design_comparison import DesignComparison
    from leafwise.simulation.method_comparison import MeanWithInterval, MethodComparison
    from leafwise.statistics.power import PowerAnalysis

_STYLE = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
_MARKERS = "osD^vPX"


def validate_plot_path(path: Path) -> None:
    """Raise `BadInput` unless `path` has an image extension and its directory exists."""
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise BadInput(f"--plot: {path} must end in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise BadInput(f"--plot: the directory {path.parent} does not exist")


def plot_method_comparisons(comparisons: Sequence[MethodComparison], path: Path) -> None:
    with _create_panels(len(comparisons), path) as panels:
        for axes, comparison in zip(panels, comparisons, strict=True):
            batches = range(len(comparison.best_batches))
            axes.plot(batches, comparison.best_batches, "k--", label="knowing every rate")
            for method, marker in zip(comparison.methods, _MARKERS, strict=False):
                _plot_interval_band(axes, batches, method.batches, marker, method.name)
            is_money = comparison.best_money_per_unit == comparison.best_profit_per_unit
            label = "profit per unit" if is_money else "profit per unit, with info_value"
            axes.set(title=comparison.market, xlabel="batch", ylabel=f"{label} (95% interval)")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def plot_design_comparisons(comparisons: Sequence[DesignComparison], path: Path) -> None:
    with _create_panels(len(comparisons), path) as panels:
        for axes, comparison in zip(panels, comparisons, strict=True):
            for design, marker in zip(comparison.designs, _MARKERS, strict=False):
                _plot_interval_band(axes, comparison.batches, design.regret, marker, design.name)
            axes.set(title=comparison.market, xlabel="batches", xticks=comparison.batches)
            axes.set(ylabel="regret per unit (95% interval)", ylim=(0, None))


def _plot_interval_band(
    axes: Axes, x_values: Sequence[int], means: Sequence[MeanWithInterval], marker: str, name: str
) -> None:
    """Plot `means` against `x_values` as a line, with their intervals as a shaded band."""
    centers, lows, highs = zip(
        *((estimate.mean, estimate.low, estimate.high) for estimate in means), strict=True
    )
    [line] = axes.plot(x_values, centers, marker=marker, markersize=4, label=name)
    axes.fill_between(x_values, lows, highs, color=line.get_color(), alpha=0.2, lw=0)


def plot_power(power: PowerAnalysis, path: Path) -> None:
    if not power.curve:
        raise BadInput("--plot: a power curve needs --units or a spec")
    with _create_panels(1, path) as [axes]:
        rates, powers = zip(
            *((100 * point.rate, 100 * point.power) for point in power.curve), strict=True
        )
        axes.plot(rates, powers, label=f"{power.units:,} units")
        axes.axhline(100 * power.wanted_power, color="k", ls="--", label="target power")
        axes.set(xlabel="the other offer's rate (%)", ylabel="power (%)", ylim=(0, 102))
        test_name = f"Test of {power.outcome}" if power.amount else "Fisher's test"
        axes.set_title(f"{test_name} against {power.baseline_rate:.3%}")


@contextmanager
def _create_panels(panel_count: int, path: Path) -> Iterator[list[Axes]]:
    """Yield `panel_count` axes in two columns, then save them with the first one's legend."""
    column_count = min(panel_count, 2)
    row_count = ceil(panel_count / column_count)
    with style.context(["tableau-colorblind10", _STYLE]):
        figure = Figure(
            (1 + 5.5 * column_count, 0.5 + 3.8 * row_count), dpi=120, layout="constrained"
        )
        panels = [
            figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)
        ]
        yield panels
        legend = panels[0].get_legend_handles_labels()
        figure.legend(*legend, loc="outside lower center", ncols=3 * column_count, frameon=False)
        try:
            figure.savefig(path)
        except OSError as error:
            raise BadInput(f"cannot write {path}: {error.strerror}") from None
