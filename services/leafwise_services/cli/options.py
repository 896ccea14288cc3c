"""The options and arguments that several commands share, and the `--json` switch."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

if TYPE_CHECKING:
    from pydantic import BaseModel


# For library messages: the option that supplies each parameter or column role.
LIBRARY_PARAMETER_OPTIONS = {
    "alpha": "--alpha",
    "amount_sd": "--amount-sd",
    "amounts": "--amounts",
    "as_of": "--as-of",
    "batch_count": "--batches",
    "batch_size": "--size",
    "budget": "--budget",
    "conversions": "--conversions",
    "converted": "--converted",
    "experiment": "--experiment",
    "final": "--final",
    "history": "--history",
    "impressions": "--impressions",
    "market_names": "--market",
    "objective": "--objective",
    "offer": "--offer",
    "power": "--power",
    "rates": "--rates",
    "units_per_offer": "--units",
    "value": "--value",
}

JsonOption = Annotated[bool, Option("--json", help="Print the result as one JSON document.")]
SeedOption = Annotated[int, Option("--seed", min=0, help="The same seed gives the same result.")]
SpecArgument = Annotated[Path, Argument(metavar="spec", help="The experiment file.")]
FilesArgument = Annotated[
    list[Path], Argument(metavar="files", help="Each is a batch, unless it has a batch column.")
]
RandomizedOption = Annotated[
    bool, Option("--randomized", help="Offers were assigned at random, unless a column says.")
]
HEADER_HELP = "The column's header, if it is not recognized automatically."
OfferHeaderOption = Annotated[str | None, Option("--offer", help=HEADER_HELP)]
ImpressionsHeaderOption = Annotated[str | None, Option("--impressions", help=HEADER_HELP)]
ConversionsHeaderOption = Annotated[str | None, Option("--conversions", help=HEADER_HELP)]
ConvertedHeaderOption = Annotated[str | None, Option("--converted", help=HEADER_HELP)]
PlotOption = Annotated[Path | None, Option("--plot", help="Plot to a .png, .svg or .pdf file.")]
UrlOption = Annotated[str, Option("--url", envvar="LEAFWISE_URL", help="The server's URL.")]
KeyOption = Annotated[
    str | None, Option("--key", envvar="LEAFWISE_KEY", help="The API key for the server.")
]
DataDirectoryOption = Annotated[
    Path | None, Option("--data", help="The data directory. [default: leafwise-data]")
]
HostOption = Annotated[str | None, Option("--host", help="The bind address. [default: 127.0.0.1]")]
PortOption = Annotated[
    int | None, Option("--port", min=0, max=65535, help="0 selects a free port. [default: 8000]")
]


def print_result[Result: BaseModel](
    result: Result, as_json: bool, show: Callable[[Result], None]
) -> None:
    """Print `result` as JSON if `as_json` is true, and otherwise pass it to `show`."""
    if as_json:
        print(result.model_dump_json(indent=2), flush=True)
    else:
        show(result)
