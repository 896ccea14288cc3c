"""Commands that manage experiments on a running server."""

import sys
from annotationlib import Format
from collections.abc import Callable
from inspect import Signature, getdoc, signature
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Concatenate

from typer import Argument, Option, Typer

from leafwise.core.errors import BadInput
from leafwise_services.cli.options import (
    FilesArgument,
    JsonOption,
    KeyOption,
    RandomizedOption,
    SpecArgument,
    UrlOption,
    print_result,
)

if TYPE_CHECKING:
    from httpx import Client

    from leafwise_services.campaigns.api_client import ExperimentStatus

app = Typer()

type _Handler = Callable[Concatenate[Client, ...], None]

_DEFAULT_URL = "http://127.0.0.1:8000"
_HELP_BY_CONTROL_ACTION = {
    "close-batch": "Refit now, and open the next batch.",
    "pause": "Serve the control offer, or no offer, until resumed.",
    "resume": "Resume a paused experiment.",
    "stop": "Refit and finish: new units get the best offer.",
}


def _register_command(name: str, summary: str | None = None) -> Callable[[_Handler], _Handler]:
    """Return a decorator that adds a command with the options `--url` and `--key`.

    The handler's first parameter is an HTTP client for that server. The others are the command's.
    """

    def register_handler(handler: _Handler) -> _Handler:
        def run_command(
            *, url: UrlOption = _DEFAULT_URL, key: KeyOption = None, **arguments: object
        ) -> None:
            from leafwise_services.campaigns.api_client import create_http_client

            with create_http_client(url, key) as http:
                handler(http, **arguments)

        _, *parameters = signature(handler, annotation_format=Format.FORWARDREF).parameters.values()
        *connection_options, _ = signature(run_command).parameters.values()
        run_command.__signature__ = Signature([*parameters, *connection_options])  # type: ignore[attr-defined]
        app.command(name, help=summary or getdoc(handler))(run_command)
        return handler

    return register_handler


def _resolve_name(argument: str | None) -> str | None:
    from leafwise_services.campaigns.api_client import resolve_experiment_name

    return argument and resolve_experiment_name(argument)


_NameArgument = Annotated[
    str,
    Argument(
        metavar="name",
        callback=_resolve_name,
        help="The experiment's name, or the path of its spec.",
    ),
]


@_register_command("apply")
def apply_spec(http: Client, spec_path: SpecArgument, as_json: JsonOption = False) -> None:
    """Create an experiment, or edit it."""
    from leafwise.experiment import PartialSpec
    from leafwise_services.campaigns.api_client import apply_experiment

    _print_status(apply_experiment(http, PartialSpec.load(spec_path)), as_json)


@_register_command("status")
def show_status(
    http: Client,
    name: Annotated[
        str | None,
        Argument(metavar="name", callback=_resolve_name, help="An experiment. [default: all]"),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show each experiment's state and the progress of its open batch."""
    from leafwise_services.campaigns.api_client import fetch_status, fetch_statuses
    from leafwise_services.cli.output.experiments import show_statuses

    if name is None:
        _print_response(fetch_statuses(http), as_json, show_statuses)
    else:
        _print_status(fetch_status(http, name), as_json)


def _add_control_command(action: str, summary: str) -> None:
    @_register_command(action, summary)
    def control_experiment(http: Client, name: _NameArgument, as_json: JsonOption = False) -> None:
        from leafwise_services.campaigns.api_client import send_control

        _print_status(send_control(http, name, action), as_json)


for _action, _summary in _HELP_BY_CONTROL_ACTION.items():
    _add_control_command(_action, _summary)


@_register_command("rollback")
def roll_back_policy(
    http: Client,
    name: _NameArgument,
    batch: Annotated[
        int | None, Option("--batch", min=0, help="[default: the previous batch]")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Serve an earlier batch's policy until the next refit."""
    from leafwise_services.campaigns.api_client import send_rollback

    _print_status(send_rollback(http, name, batch), as_json)


@_register_command("history")
def list_changes(http: Client, name: _NameArgument, as_json: JsonOption = False) -> None:
    """List every change to an experiment."""
    from leafwise_services.campaigns.api_client import fetch_history
    from leafwise_services.cli.output.experiments import show_history

    _print_response(fetch_history(http, name), as_json, show_history)


@_register_command("import")
def upload_files(
    http: Client,
    name: _NameArgument,
    files: FilesArgument,
    randomized: RandomizedOption = False,
    as_json: JsonOption = False,
) -> None:
    """Load files into a running experiment. Importing one twice changes nothing."""
    from leafwise.files.file_series import read_file_series
    from leafwise_services.campaigns.file_import import fetch_experiment, import_files
    from leafwise_services.cli.output.experiments import show_import_result
    from leafwise_services.cli.output.terminal import show_read_progress

    experiment = fetch_experiment(http, name)
    with show_read_progress(files) as on_progress:
        aggregates = read_file_series(experiment, files, on_progress)
    result = import_files(http, experiment, aggregates, randomized)
    print_result(result, as_json, show_import_result)


@_register_command("export")
def export_units(
    http: Client,
    name: _NameArgument,
    output_path: Annotated[Path, Option("--out", help="A .csv or .parquet file.")],
) -> None:
    """Write a running experiment's mature trials, with their probabilities, to a file."""
    from leafwise_services.campaigns.api_client import download_export

    file_format = output_path.suffix[1:].lower()
    if file_format not in ("csv", "parquet"):
        raise BadInput(f"--out: {output_path} must end in .csv or .parquet")
    download_export(http, name, file_format, output_path)
    print(f"Wrote {output_path}", file=sys.stderr)


def _print_status(status: ExperimentStatus, as_json: bool) -> None:
    from leafwise_services.cli.output.experiments import show_statuses

    _print_response(status, as_json, lambda _: show_statuses([status]))


def _print_response[Response](
    response: Response, as_json: bool, show: Callable[[Response], None]
) -> None:
    if as_json:
        print(dumps(response, indent=2, ensure_ascii=False))
    else:
        show(response)
