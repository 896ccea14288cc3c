"""Commands that run the services: `up`, `serve` and `demo`."""

import gc
import sys
import time
from contextlib import suppress
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from leafwise_services.cli.options import (
    DataDirectoryOption,
    HostOption,
    JsonOption,
    KeyOption,
    PortOption,
    SeedOption,
    print_result,
)

app = Typer()


@app.command("up")
def run_all_services(
    data_directory: DataDirectoryOption = None, host: HostOption = None, port: PortOption = None
) -> None:
    """Run all four services on one port: embedded, or on LEAFWISE_KAFKA and LEAFWISE_REDIS."""
    _run_until_interrupted(None, data=data_directory, host=host, port=port)


@app.command("serve")
def run_service(
    service: Annotated[
        Literal["allocation", "ingestion", "modeling", "analysis"], Argument(metavar="service")
    ],
    data_directory: DataDirectoryOption = None,
    host: HostOption = None,
    port: PortOption = None,
) -> None:
    """Run one service on LEAFWISE_KAFKA and LEAFWISE_REDIS, as a container does."""
    _run_until_interrupted(service, data=data_directory, host=host, port=port)


def _run_until_interrupted(service: str | None, **flags: object) -> None:
    from leafwise_services.runtime.logging_config import configure_server_logging
    from leafwise_services.runtime.settings import Settings

    settings = Settings.from_flags(**flags)

    from leafwise_services.app.bootstrap import SERVICE_NAMES, start_services

    configure_server_logging(service)
    with start_services(settings, service_names=[service] if service else SERVICE_NAMES) as url:
        gc.freeze()  # collecting over the imported modules' objects would stall requests
        print(
            f"{service or 'leafwise'} is up at {url}, with its data in {settings.data}", flush=True
        )
        _wait_for_interrupt()


@app.command("demo")
def run_demo_campaign(
    should_exit: Annotated[bool, Option("--exit", help="Exit after printing the result.")] = False,
    port: Annotated[int, Option("--port", min=0, max=65535, help="0 selects a free port.")] = 0,
    url: Annotated[str | None, Option("--url", help="Run against this server, then exit.")] = None,
    market_name: Annotated[
        str, Option("--market", help="A market of `simulate`. In coupons, orders have amounts.")
    ] = "dog-portraits",
    batch_size: Annotated[
        int | None, Option("--size", min=1, help="Units per batch. [default: the market's]")
    ] = None,
    key: KeyOption = None,
    seed: SeedOption = 0,
    as_json: JsonOption = False,
) -> None:
    """Run a simulated campaign through the HTTP API."""
    from leafwise.simulation.builtin_markets import create_builtin_market
    from leafwise.simulation.market import resize_market
    from leafwise_services.campaigns.demo import run_demo
    from leafwise_services.campaigns.driver import run_embedded_campaign, run_remote_campaign
    from leafwise_services.cli.output.campaigns import DemoProgressBar, show_demo_result

    market = resize_market(create_builtin_market(market_name), batch_size, None)
    experiment = market.experiment
    if url:
        campaign_context = run_remote_campaign(experiment, url, key)
    else:
        campaign_context = run_embedded_campaign(experiment, seed, port)
    with campaign_context as campaign:
        with DemoProgressBar(experiment.batches.list_batch_sizes()) as bar:

            def show_refit(batch: int) -> None:
                bar.show_segment_count(batch, len(campaign.get_report().segments))

            result = run_demo(campaign, market, seed, bar.show_units, show_refit)
        print_result(result, as_json, show_demo_result)
        if not (should_exit or url):
            print(f"\nThe dashboard is at {campaign.page_url}. Ctrl-C stops.", file=sys.stderr)
            _wait_for_interrupt()


def _wait_for_interrupt() -> None:
    """Block until SIGINT or SIGTERM."""
    with suppress(KeyboardInterrupt):
        while True:
            time.sleep(3600)
