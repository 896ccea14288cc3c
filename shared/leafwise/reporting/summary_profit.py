"""The summary's sentences on money: total profit, incremental profit and adjusted amounts."""

from collections.abc import Iterator

from leafwise.experiment import Experiment
from leafwise.reporting.money import has_info_value
from leafwise.reporting.schemas import Report
from leafwise.reporting.summary_findings import is_unprofitable

_MIN_REMOVED_SHARE = 0.01  # of the amounts, for the cap to be mentioned
_MIN_IMPUTED_SHARE = 0.05  # of the conversions, for imputation to be mentioned


def describe_total_profit(experiment: Experiment, report: Report) -> Iterator[str]:
    if not report.mature_trial_count:
        return
    sentence = (
        f"The profit over {report.mature_trial_count:,} mature {report.trial_noun}s is "
        f"{report.profit:,.2f}."
    )
    if has_info_value(experiment):
        sentence += " That is with `info_value` at 1, like every profit here, and unlike the model."
    if unshown_profit := round(report.profit - report.shown_profit, 2):
        sentence += (
            f" The profit where the offer was shown is {report.shown_profit:,.2f}, and the policy "
            f"uses only that. The other {unshown_profit:,.2f} came from people who were not shown "
            "the offer, as after a lost auction or a fallback."
        )
    if not report.pick and (
        report.shown_profit > 0 if is_unprofitable(report) else report.shown_profit < 0
    ):
        sentence += (
            " The profit totals all that was served, including exploration, whereas the policy "
            f"compares each offer's expected profit on a segment's next {report.trial_noun}."
        )
    yield sentence


def describe_incremental_profit(experiment: Experiment, report: Report) -> Iterator[str]:
    """State the gain over the baseline or, if that could convert, why the gain is unknown."""
    result = report.incremental_profit
    has_control = experiment.control_index is not None
    baseline = f"giving everyone {repr(result.baseline) if has_control else 'no offer'}"
    if result.estimate is None:
        unprompted = report.no_offer_outcomes.conversions if report.no_offer_outcomes else 0
        if has_control or unprompted:
            sentence = f"Against {baseline}, the incremental profit is unknown: {result.reason}."
            if unprompted:
                sentence += f" Units that got no offer had {unprompted:,.10g} conversions."
            yield sentence
        return
    sentence = f"Against {baseline}, the incremental profit is {result.estimate:+,.2f}"
    if result.low is not None and result.high is not None:
        sentence += f" (95% interval {result.low:+,.2f} to {result.high:+,.2f})"
    if result.first_windows_only:
        sentence += f", in each unit's first {experiment.window}"
    sentence += "."
    if result.reason:
        sentence += f" Its error is unknown: {result.reason}."
    if result.uncovered_observations:
        total = result.observations + result.uncovered_observations
        sentence += (
            f" That covers {result.observations:,} of {total:,} {report.observed_per}s: the others "
            "had no random baseline."
        )
    yield sentence


def describe_adjusted_amounts(report: Report) -> Iterator[str]:
    """State what the cap removed and what was imputed, if either is a material share."""
    summary = report.value_cap
    if summary is None:
        return
    total_amount = sum(offer.value for offer in report.offers)
    if abs(summary.removed_amount) > _MIN_REMOVED_SHARE * abs(total_amount):
        noun = report.trial_noun + ("" if summary.capped_trials == 1 else "s")
        profit = f", or {summary.removed_profit:,.2f} of profit," if summary.removed_profit else ""
        yield (
            f"The cap on amounts removed {summary.removed_amount:,.2f}{profit} from "
            f"{summary.capped_trials:,} {noun}. If those amounts are real, raise `value_cap`."
        )
    conversion_count = sum(offer.conversions for offer in report.offers)
    if summary.imputed_conversions > _MIN_IMPUTED_SHARE * conversion_count:
        has_amounts = any(offer.mean_amount is not None for offer in report.offers)
        basis = "mean" if has_amounts else "`value`"
        yield (
            f"{summary.imputed_conversions:,.10g} of {conversion_count:,.10g} conversions had no "
            f"usable amount. They count at their offer's {basis}, for "
            f"{summary.imputed_profit:,.2f} of profit."
        )
