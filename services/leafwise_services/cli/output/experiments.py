"""Terminal output for the status, history and imports of running experiments."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING

from leafwise_services.cli.output import terminal

if TYPE_CHECKING:
    from leafwise_services.campaigns.api_client import ExperimentStatus, HistoryEntry
    from leafwise_services.campaigns.file_import import ImportResult


def show_statuses(statuses: list[ExperimentStatus]) -> None:
    def format_row(status: ExperimentStatus) -> list[str]:
        batch_count, progress = status["spec"]["batches"]["count"], status["progress"]
        batch = str(status["batch"])
        if batch_count and status["batch"] < batch_count:
            batch += f" (last: {batch_count - 1})"
        sizes = (progress[name] for name in ("units", "mature", "size", "projected_size"))
        return [
            status["name"],
            status["state"],
            batch,
            *("-" if size is None else f"{size:,}" for size in sizes),
        ]

    if not statuses:
        terminal.console.print("There is no experiment yet. Start one with `leafwise apply SPEC`.")
        return
    header = ["experiment", "state", "batch", "units", "mature", "closes at", "projected"]
    terminal.show_table("Experiments", header, map(format_row, statuses), text_column_count=3)
    notes = []
    for status in statuses:
        name, spend = status["name"], status["spend"]
        if status["waiting"]:
            notes.append(f"{name}, when the batch closes: {', '.join(status['waiting'])}.")
        notes += [
            f"{name}: {suspension['offer']!r} is suspended, because {suspension['reason']}."
            for suspension in status["suspended"]
        ]
        if spend:
            notes.append(
                f"{name} has spent {spend['total']:,.2f}, and {spend['today']:,.2f} today."
            )
        if status["failure"]:
            notes.append(f"{name}: {status['failure']}")
    terminal.show_notes(notes)


def show_history(changes: list[HistoryEntry]) -> None:
    rows = (
        [
            f"{datetime.fromtimestamp(change['time'], UTC):%Y-%m-%d %H:%M:%S}",
            str(change["batch"]),
            change["reason"],
        ]
        for change in changes
    )
    terminal.show_table("History", ["time (UTC)", "batch", "change"], rows, text_column_count=3)


def show_import_result(imported: ImportResult) -> None:
    rows = (
        [
            entry.file,
            "there already" if entry.batch is None else str(entry.batch),
            f"{entry.units:,}",
        ]
        for entry in imported.batches
    )
    terminal.show_table("Imported", ["file", "batch", "units"], rows)
    terminal.show_notes(imported.notes)
