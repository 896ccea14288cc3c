"""Commands that work on files and need no server."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import isnan
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from leafwise.core.errors import BadInput
from leafwise.core.persistence import write_atomically
from leafwise_services.cli.options import (
    ConversionsHeaderOption,
    ConvertedHeaderOption,
    FilesArgument,
    ImpressionsHeaderOption,
    JsonOption,
    OfferHeaderOption,
    RandomizedOption,
    SeedOption,
    SpecArgument,
    print_result,
)

if TYPE_CHECKING:
    from leafwise.experiment import Experiment
    from leafwise.files.aggregation import FileAggregate

app = Typer()

AsOfOption = Annotated[
    str | None,
    Option(
        "--as-of",
        help="The time up to which the files are complete. It needs a `decided_at` column.",
        metavar="TIME",
    ),
]


@app.command("init")
def write_spec_draft(
    file: Annotated[
        Path, Argument(metavar="file", help="An export, a past experiment or a customer list.")
    ],
    output_path: Annotated[
        Path | None, Option("--out", help="Write the spec here instead of printing it.")
    ] = None,
    offer: OfferHeaderOption = None,
    impressions: ImpressionsHeaderOption = None,
    conversions: ConversionsHeaderOption = None,
    converted: ConvertedHeaderOption = None,
    as_json: JsonOption = False,
) -> None:
    """Draft a commented spec from a file."""
    from leafwise.files.spec_inference import draft_spec
    from leafwise_services.cli.arguments import collect_headers

    if output_path and output_path.exists():
        raise BadInput(f"--out: {output_path} exists and may hold your edits; choose another name")
    headers = collect_headers(
        offer=offer, impressions=impressions, conversions=conversions, converted=converted
    )
    draft = draft_spec(file, headers)
    print(*draft.notes, sep="\n", file=sys.stderr)
    with _write_output(output_path, [], "") as temporary_path:
        if temporary_path:
            temporary_path.write_text(draft.text, "utf-8")
    print_result(draft, as_json, lambda _: print(end="" if output_path else draft.text))


@app.command("plan")
def plan_batch(
    spec_path: SpecArgument,
    size: Annotated[str, Option("--size", help="The units to buy.", metavar="N")],
    files: Annotated[
        list[Path] | None, Argument(metavar="files", help="The exports of all batches so far.")
    ] = None,
    population: Annotated[
        str | None,
        Option(
            "--population",
            help="The reachable audience size, or a file of audience sizes.",
            metavar="N|FILE",
        ),
    ] = None,
    min_units: Annotated[
        int | None,
        Option(
            "--min-units",
            min=1,
            help="The minimum size of a targeted row. [default: 1% of --size, at most 1000]",
        ),
    ] = None,
    output_path: Annotated[
        Path | None, Option("--out", help="Also write the rows to this CSV file.")
    ] = None,
    as_of: AsOfOption = None,
    as_json: JsonOption = False,
) -> None:
    """Plan the audiences to target in the next batch, with one row per ad set."""
    from leafwise.files.audience_tables import write_plan
    from leafwise.offline.workflows import plan_next_batch
    from leafwise_services.cli.arguments import parse_count, parse_population
    from leafwise_services.cli.output.reports import show_plan

    unit_count = parse_count("--size", size)
    audience_sizes = parse_population(population)
    files = files or []
    input_paths = [spec_path, *files]
    if isinstance(audience_sizes, Path):
        input_paths.append(audience_sizes)
    with (
        _write_output(output_path, input_paths) as temporary_path,
        _read_inputs(spec_path, files, as_of) as (experiment, aggregates, _),
    ):
        plan = plan_next_batch(experiment, aggregates, unit_count, audience_sizes, min_units)
        if temporary_path:
            with temporary_path.open("wb") as file:
                write_plan(plan, file)
    print_result(plan, as_json, show_plan)


@app.command("assign")
def assign_mailing_list(
    spec_path: SpecArgument,
    list_path: Annotated[
        Path, Argument(metavar="LIST", help="A row per person, with the covariates.")
    ],
    output_path: Annotated[Path, Option("--out", help="The CSV file to write.")],
    history: Annotated[
        list[Path] | None,
        Option("--history", help="An earlier batch, with its outcomes. Repeatable."),
    ] = None,
    budget: Annotated[
        float | None, Option("--budget", min=0, max=1e15, help="The maximum spend.")
    ] = None,
    seed: SeedOption = 0,
    salt: Annotated[
        str | None, Option("--salt", help="The key of the draws. [default: NAME/SEED]")
    ] = None,
    as_of: AsOfOption = None,
    as_json: JsonOption = False,
) -> None:
    """Assign an offer, or no offer, to each row of a mailing list."""
    from leafwise.files.customer_list import CustomerList
    from leafwise.offline.mailing import assign_next_batch
    from leafwise_services.cli.output.reports import show_mailing

    if budget is not None and isnan(budget):
        raise BadInput(f"--budget: must be a number, not {budget}")
    files = history or []
    with (
        _write_output(output_path, [spec_path, list_path, *files]) as temporary_path,
        _read_inputs(spec_path, files, as_of, list_path) as (experiment, aggregates, on_progress),
    ):
        customer_list = CustomerList.from_file(
            experiment, list_path, partial(on_progress, list_path)
        )
        path = temporary_path or output_path
        result = assign_next_batch(experiment, aggregates, customer_list, budget, path, seed, salt)
    print_result(result, as_json, show_mailing)


@app.command("analyze")
def analyze_experiment(
    spec_path: SpecArgument,
    files: FilesArgument,
    randomized: RandomizedOption = False,
    final: Annotated[
        bool | None,
        Option("--final/--running", help="Whether it ended as planned. [default: from the spec]"),
    ] = None,
    html_path: Annotated[
        Path | None, Option("--html", help="Also write the dashboard's page to this file.")
    ] = None,
    as_of: AsOfOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compute the report from files: effects, segments, benchmarks and checks."""
    from leafwise.offline.workflows import analyze_files
    from leafwise_services.cli.output.reports import show_report

    with (
        _write_output(html_path, files, ".html") as temporary_path,
        _read_inputs(spec_path, files, as_of) as (experiment, aggregates, _),
    ):
        report, policy = analyze_files(experiment, aggregates, randomized, final)
        if temporary_path:
            from leafwise_services.analysis.dashboard.rendering import render_standalone_page

            temporary_path.write_text(render_standalone_page(report, policy), "utf-8")
    print_result(report, as_json, show_report)


@app.command("evaluate")
def evaluate_rule(
    spec_path: SpecArgument,
    files: FilesArgument,
    rule_path: Annotated[
        Path, Option("--rule", help="A YAML list of cases, each with `when` and `offer`.")
    ],
    randomized: RandomizedOption = False,
    as_of: AsOfOption = None,
    as_json: JsonOption = False,
) -> None:
    """Estimate from files the profit that a targeting rule would have earned."""
    from leafwise.offline.workflows import evaluate_files
    from leafwise.reporting.target_policy import RuleFile
    from leafwise_services.cli.output.reports import show_evaluation

    cases = RuleFile.load(rule_path)
    with _read_inputs(spec_path, files, as_of) as (experiment, aggregates, _):
        evaluation = evaluate_files(experiment, aggregates, cases, randomized)
    print(*(note for file in aggregates for note in file.notes), sep="\n", file=sys.stderr)
    print_result(evaluation, as_json, show_evaluation)


@app.command("replay")
def replay_experiment(
    spec_path: SpecArgument,
    file: Annotated[
        Path,
        Argument(metavar="file", help="A past experiment whose offers were assigned at random."),
    ],
    seed: SeedOption = 0,
    as_of: AsOfOption = None,
    as_json: JsonOption = False,
) -> None:
    """Replay a past randomized experiment to estimate the profit of adaptive allocation."""
    from leafwise.experiment import Experiment
    from leafwise.files import read_history

    experiment = Experiment.load(spec_path)
    history = read_history(experiment, file, as_of=as_of)

    from leafwise_services.campaigns.replay import run_replay
    from leafwise_services.cli.output.campaigns import show_replay_result
    from leafwise_services.cli.output.terminal import show_progress

    with show_progress("replaying") as on_progress:
        result = run_replay(experiment, history, seed, on_progress)
    print_result(result, as_json, show_replay_result)


@contextmanager
def _read_inputs(
    spec_path: Path, files: Sequence[Path], as_of: str | None, *other_paths: Path
) -> Iterator[tuple[Experiment, list[FileAggregate], Callable[[Path, float], None]]]:
    """Load the spec and aggregate `files` under a progress bar that also covers `other_paths`.

    Yields the experiment, the aggregates and the progress callback.
    """
    from leafwise.experiment import Experiment
    from leafwise.files.file_series import read_file_series
    from leafwise_services.cli.output.terminal import show_read_progress

    experiment = Experiment.load(spec_path)
    with show_read_progress([*files, *other_paths]) as on_progress:
        yield experiment, read_file_series(experiment, files, on_progress, as_of), on_progress


@contextmanager
def _write_output(
    output_path: Path | None, input_paths: Sequence[Path], suffix: str = ".csv"
) -> Iterator[Path | None]:
    """Yield a temporary path that atomically replaces `output_path`, or None if that is None.

    `output_path` must end in `suffix`, and must not be one of `input_paths`.
    """
    if output_path is None:
        yield None
        return
    if not output_path.name.lower().endswith(suffix):
        raise BadInput(f"--out: {output_path} must end in {suffix}")
    if output_path.exists() and any(
        path.exists() and output_path.samefile(path) for path in input_paths
    ):
        raise BadInput(f"--out: {output_path} would overwrite an input file; choose another name")
    with write_atomically(output_path) as temporary_path:
        yield temporary_path
    print(f"Wrote {output_path}", file=sys.stderr)
