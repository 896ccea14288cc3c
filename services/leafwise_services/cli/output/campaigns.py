"""Terminal output for the demo and for replays."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

from leafwise.tabular.diagnostics import format_count
from leafwise_services.cli.output import terminal
from leafwise_services.cli.output.reports import show_effects, show_summary

if TYPE_CHECKING:
    from leafwise_services.campaigns.demo import DemoResult
    from leafwise_services.campaigns.driver import BatchResult
    from leafwise_services.campaigns.replay import ReplayResult

_MAX_OFFER_COLUMNS = 4


class DemoProgressBar:
    """A context manager that shows the demo's progress through batches of `batch_sizes`."""

    def __init__(self, batch_sizes: Sequence[int]) -> None:
        self._batch_sizes = batch_sizes
        self._bar = terminal.create_progress_bar()
        self._task = self._bar.add_task("", total=sum(batch_sizes))

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self._bar.update(self._task, description="finished")
        self._bar.stop()

    def show_units(self, batch: int, decided_count: int) -> None:
        stage = "refitting" if decided_count == self._batch_sizes[batch] else "deciding "
        completed = sum(self._batch_sizes[:batch]) + decided_count
        self._bar.update(self._task, completed=completed, description=f"batch {batch}: {stage}")

    def show_segment_count(self, batch: int, segment_count: int) -> None:
        self._bar.console.print(f"After batch {batch}: {format_count(segment_count, 'segment')}")


def show_demo_result(demo: DemoResult) -> None:
    show_batches(demo.batches)
    terminal.show_segments(demo.report.segments)
    title = "Effects on the conversion rate, in percentage points (randomized units only)"
    show_effects(title, demo.report.effects, demo.report.final, 100)
    rows = [("in money", demo.money, demo.ab_test_money)]
    if demo.profit != demo.money:
        rows += [("with info_value", demo.profit, demo.ab_test_profit)]
    terminal.show_profits("Profit, on the same units", "plain A/B test", rows, ",.0f")
    show_summary(demo.report)
    terminal.show_notes(demo.report.notes)


def show_replay_result(result: ReplayResult) -> None:
    terminal.console.print(f"Used {result.used:,} of the file's {result.rows:,} units.")
    show_batches(result.batches)
    terminal.show_segments(result.segments)
    rows = [("in money", result.money_per_unit, result.uniform_money_per_unit)]
    if result.uniform_money_per_unit != result.uniform_profit_per_unit:
        rows += [("with info_value", result.profit_per_unit, result.uniform_profit_per_unit)]
    terminal.show_profits("Profit per unit", "uniform", rows, ".4f")
    terminal.show_notes(result.notes)


def show_batches(batches: Sequence[BatchResult]) -> None:
    """Print a row per batch, with a column for each of the last batch's most assigned offers."""
    last_counts = batches[-1].offers
    top_offers = sorted(last_counts, key=lambda name: -last_counts[name])[:_MAX_OFFER_COLUMNS]
    names = [name for name in last_counts if name in top_offers]
    has_no_offer = any(batch.no_offer for batch in batches)

    def format_row(batch: BatchResult) -> list[str]:
        unit_counts = [batch.offers[name] for name in names]
        if has_no_offer:
            unit_counts.append(batch.no_offer)
        shares = [f"{unit_count / batch.units:.0%}" for unit_count in unit_counts]
        return [str(batch.batch), f"{batch.units:,}", f"{batch.conversions:,}", *shares]

    header = ["batch", "units", "conversions", *names]
    if has_no_offer:
        header.append("no offer")
    terminal.show_table("Batches", header, map(format_row, batches))
