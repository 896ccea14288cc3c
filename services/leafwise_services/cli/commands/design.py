"""Commands for designing an experiment: `simulate`, `power`, `prior` and `train`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option, Typer

from leafwise_services.cli.options import (
    HEADER_HELP,
    ConversionsHeaderOption,
    ConvertedHeaderOption,
    ImpressionsHeaderOption,
    JsonOption,
    OfferHeaderOption,
    PlotOption,
    SeedOption,
    print_result,
)

if TYPE_CHECKING:
    from leafwise.experiment import Experiment
    from leafwise.statistics.amount_power import HistorySummary

app = Typer()

AmountsOption = Annotated[
    str | None,
    Option(
        "--amounts", help="A conversion's mean amount: one for each rate, as 60,54, or for all."
    ),
]
AmountSdOption = Annotated[
    float | None,
    Option("--amount-sd", help="The standard deviation of one amount. [default: its mean]"),
]


@app.command("simulate")
def run_simulation(
    spec_path: Annotated[
        Path | None, Argument(metavar="spec", help="The experiment file, for --rates.")
    ] = None,
    rates: Annotated[
        str | None,
        Option(
            "--rates",
            help="Rates to assume: one for each offer, as 1%,1.5%, or a file of audiences.",
        ),
    ] = None,
    amounts: AmountsOption = None,
    amount_sd: AmountSdOption = None,
    objective: Annotated[
        Literal["profit", "best_offer"] | None,
        Option("--objective", help="[default: that of the spec, market or method, or else profit]"),
    ] = None,
    market: Annotated[
        list[str] | None,
        Option(
            "--market",
            help="dog-portraits, direct-mail, headlines, seasons or coupons; for best_offer, also "
            "gumbel-10 or gumbel-100. [default: the first five, or the last two]",
        ),
    ] = None,
    method: Annotated[
        list[str] | None,
        Option(
            "--method",
            help="bayes, cart, thompson, rollout or uniform; for best_offer, q_myopic, "
            "policy_gradient, dts, thompson, top_two, elimination or uniform. [default: all]",
        ),
    ] = None,
    batch_size: Annotated[
        int | None, Option("--size", min=1, max=10**12, help="Units per batch.")
    ] = None,
    batch_count: Annotated[
        int | None, Option("--batches", min=2, help="The batch count. [default: the spec's]")
    ] = None,
    run_count: Annotated[
        int | None,
        Option(
            "--runs",
            min=2,
            max=100_000,
            help="Campaigns per method. [default: 20; best_offer, 200 or more]",
        ),
    ] = None,
    plot_path: PlotOption = None,
    seed: SeedOption = 0,
    as_json: JsonOption = False,
) -> None:
    """Compare methods on built-in markets, or on your own rates."""
    from leafwise.simulation import design_scenarios
    from leafwise.simulation.builtin_markets import AssumedAmounts, create_markets
    from leafwise.simulation.market import resize_market
    from leafwise.simulation.method_comparison import simulate_methods
    from leafwise_services.cli.arguments import parse_amounts, parse_rates_or_path
    from leafwise_services.cli.output.simulations import (
        show_design_comparisons,
        show_method_comparisons,
    )
    from leafwise_services.cli.output.terminal import show_progress

    if plot_path:
        from leafwise_services.cli.output import plots

        plots.validate_plot_path(plot_path)
    experiment = _load_optional_spec(spec_path)
    true_rates = parse_rates_or_path(rates, experiment)
    true_amounts = AssumedAmounts(tuple(parse_amounts(amounts)), amount_sd)
    market_names, method_names = market or [], method or []
    if design_scenarios.should_compare_designs(objective, experiment, market_names, method_names):
        scenarios = design_scenarios.create_scenarios(
            experiment, true_rates, market_names, batch_size, batch_count, true_amounts
        )
        with show_progress("campaigns") as on_progress:
            design_comparisons = design_scenarios.simulate_designs(
                scenarios, method_names, run_count, seed, on_progress
            )
        if plot_path:
            plots.plot_design_comparisons(design_comparisons.markets, plot_path)
        print_result(design_comparisons, as_json, show_design_comparisons)
    else:
        markets = create_markets(experiment, true_rates, market_names, true_amounts)
        markets = [resize_market(original, batch_size, batch_count) for original in markets]
        with show_progress("campaigns") as on_progress:
            method_comparisons = simulate_methods(
                markets, method_names, run_count, seed, on_progress
            )
        if plot_path:
            plots.plot_method_comparisons(method_comparisons.markets, plot_path)
        print_result(method_comparisons, as_json, show_method_comparisons)


@app.command("power")
def analyze_power(
    rates: Annotated[
        str | None, Option("--rates", help="The baseline's rate, then others', as 0.6%,0.45%.")
    ] = None,
    spec_path: Annotated[
        Path | None, Argument(metavar="spec", help="Take the sample size from this spec.")
    ] = None,
    units_per_offer: Annotated[
        int | None, Option("--units", min=1, max=10**12, help="Randomized units per offer.")
    ] = None,
    amounts: AmountsOption = None,
    amount_sd: AmountSdOption = None,
    history_path: Annotated[
        Path | None,
        Option("--history", help="Past trials of the spec, for the default rate and amounts."),
    ] = None,
    power: Annotated[float, Option("--power", help="The target power.")] = 0.8,
    alpha: Annotated[float, Option("--alpha", help="The significance level.")] = 0.05,
    plot_path: PlotOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compute an experiment's power, minimum detectable effect and required sample size."""
    from leafwise.statistics.power import analyze_experiment_power
    from leafwise_services.cli.arguments import parse_amounts, parse_rates
    from leafwise_services.cli.output.simulations import show_power_analysis

    experiment = _load_optional_spec(spec_path)
    result = analyze_experiment_power(
        experiment,
        [] if rates is None else parse_rates(rates),
        units_per_offer,
        power,
        alpha,
        parse_amounts(amounts),
        amount_sd,
        _summarize_history(experiment, history_path) if history_path else None,
    )
    if plot_path:
        from leafwise_services.cli.output import plots

        plots.validate_plot_path(plot_path)
        plots.plot_power(result, plot_path)
    print_result(result, as_json, show_power_analysis)


@app.command("prior")
def fit_prior(
    file: Annotated[
        Path,
        Argument(metavar="file", help="Past experiments: a row per offer of each, or per unit."),
    ],
    experiment: Annotated[str | None, Option("--experiment", help=HEADER_HELP)] = None,
    offer: OfferHeaderOption = None,
    impressions: ImpressionsHeaderOption = None,
    conversions: ConversionsHeaderOption = None,
    converted: ConvertedHeaderOption = None,
    value: Annotated[
        str | None, Option("--value", help="The value column's header, for `outcome: value`.")
    ] = None,
    value_cap: Annotated[
        str | None,
        Option("--value-cap", help="As the spec's `value_cap`. [default: from the data]"),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Fit a `prior` block for `objective: best_offer` from past experiments."""
    from leafwise.files.past_experiments import fit_prior_from_file
    from leafwise_services.cli.arguments import collect_headers, parse_value_cap
    from leafwise_services.cli.output.simulations import show_fitted_prior

    headers = collect_headers(
        experiment=experiment,
        offer=offer,
        impressions=impressions,
        conversions=conversions,
        converted=converted,
        value=value,
    )
    fitted = fit_prior_from_file(file, headers, parse_value_cap(value_cap))
    print_result(fitted, as_json, show_fitted_prior)


@app.command("train")
def train_network(
    output_path: Annotated[Path, Option("--out", help="The JSON file to write.")],
    spec_path: Annotated[
        Path | None, Argument(metavar="spec", help="If omitted, train for any experiment.")
    ] = None,
    batch_count: Annotated[
        int | None, Option("--batches", min=2, help="The horizon after the first batch (PG-m).")
    ] = None,
    steps: Annotated[
        int | None, Option("--steps", min=1, help="[default: 1000; with no spec, 40000]")
    ] = None,
    seed: SeedOption = 0,
) -> None:
    """Train a network for `design: policy_gradient`. Requires the `pg` extra."""
    from leafwise.core.persistence import write_atomically
    from leafwise.design.training import build_training_problem
    from leafwise_services.cli.output.terminal import create_progress_bar

    problem = build_training_problem(_load_optional_spec(spec_path), batch_count)
    step_count = steps or problem.default_step_count
    with write_atomically(output_path) as temporary_path, create_progress_bar() as bar:
        task = bar.add_task("training", total=step_count)
        network = problem.train(step_count, seed, on_step=lambda: bar.advance(task))
        temporary_path.write_text(network.model_dump_json() + "\n")
    print(
        f"Wrote {output_path}. Name it in the spec as `network`, beside `design: policy_gradient`.",
        file=sys.stderr,
    )


def _summarize_history(experiment: Experiment | None, path: Path) -> HistorySummary:
    from leafwise.core.errors import BadInput
    from leafwise.files import read_history
    from leafwise.statistics.amount_power import HistorySummary

    if experiment is None:
        raise BadInput("--history: needs the spec, which names the file's offers and goal")
    history = read_history(experiment, path)
    print(*history.notes, sep="\n", file=sys.stderr)
    return HistorySummary.from_counts(experiment, history.select_observations().counts(experiment))


def _load_optional_spec(path: Path | None) -> Experiment | None:
    from leafwise.experiment import Experiment

    return Experiment.load(path) if path else None
