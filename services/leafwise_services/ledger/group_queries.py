"""The SQL that sums the rows of `outcome_queries` into the groups of `TrialAggregates`."""

from math import inf

from leafwise.experiment import Experiment
from leafwise_services.ledger.outcome_queries import CLUSTER

MATURITY_KEYS = {"mature": "matures_at <= $as_of"}
# These replace the keys that a count by age does not need.
OMITTED_KEYS = {
    **dict.fromkeys(("context", "unknown"), "NULL::TEXT"),
    **dict.fromkeys(("cluster", "fold"), "NULL::INT"),
    "probability": "NULL::DOUBLE",
}

_MAX_SQUARED_NUMBER = 1e9  # a sum of 1e8 such squares fits a decimal

# The rule of `compute_amount_keys`.
_AMOUNT_STEP = "pow(10, greatest(floor(log10(abs(value::DOUBLE))) - 1, -9))"
_AMOUNT_KEY = f"""
    if(value = 0, 0, sign(value) * ceil(abs(value::DOUBLE) / {_AMOUNT_STEP}) * {_AMOUNT_STEP})
"""
# A group's amounts are at most its key, so dividing by this keeps their squares in range.
_AMOUNT_SCALE = f"greatest(abs(amount_key) / {_MAX_SQUARED_NUMBER}, 1)"

_KEYS = {
    **{name: name for name in ("kept", "batch", "offer", "randomized", "shown", "probability")},
    **{name: name for name in ("is_trial", "is_observation", "is_repeat")},
    "restricted": "coalesce(restricted, false)",
    "cluster": CLUSTER,
    "fold": "if($folds = 1, 0, (unit % $folds::UBIGINT)::INT)",
    "unknown": "if(kept, unknown, NULL)",
    "context": "if(kept, context, NULL)",
}


def select_groups(experiment: Experiment, outcomes: str, extra_keys: dict[str, str]) -> str:
    """Return SQL that groups `outcomes`. Those that downsampling omits count, without contexts.

    Args:
        experiment: The spec. Amounts above and below a numeric `value_cap` are in separate groups.
        outcomes: The result of `outcome_queries.select_outcomes`.
        extra_keys: The SQL of `mature`, and of each other key to add or replace, by name.
    """
    cap = experiment.value_cap if isinstance(experiment.value_cap, float | int) else inf
    is_capped = f"abs(value::DOUBLE) > {cap!r}" if cap < inf else "false"
    keys = _KEYS | extra_keys
    return f"""
        SELECT {", ".join(keys)},
            count(*) AS units,
            count(*) AS people,
            sum(converted::INT)::BIGINT AS conversions,
            sum(valued::INT)::BIGINT AS valued_conversions,
            sum(if(drawn, impressions, shown::BIGINT))::BIGINT AS impressions,
            sum(spend)::DOUBLE AS spend,
            {_build_sum_of_squares("spend", "1")} AS spend_squared,
            sum(if(converted, spend, 0))::DOUBLE AS converted_spend,
            sum(if(drawn, priced, 0))::BIGINT AS priced,
            sum(if(drawn, paid, 0))::DOUBLE AS paid,
            sum(value)::DOUBLE AS value,
            {_build_sum_of_squares("value", _AMOUNT_SCALE)} AS value_squared,
            sum(pairs)::BIGINT AS repeat_conversion_pairs
        FROM (
            SELECT {", ".join(f"{sql} AS {name}" for name, sql in keys.items())},
                {_AMOUNT_KEY} AS amount_key, {is_capped} AS is_capped, unit, drawn, converted,
                valued, impressions, spend, priced, paid, value, pairs
            FROM (
                SELECT *,
                    $downsampling_factor = 1 OR unit % $downsampling_factor::UBIGINT = 0 AS drawn,
                    drawn OR converted AS kept
                FROM ({outcomes})
            )
        ) GROUP BY {", ".join(keys)}, amount_key, is_capped
        ORDER BY batch, min(unit), hash(
            mature, kept, offer, randomized, shown, restricted, probability,
            is_trial, is_observation, is_repeat, unknown, context
        ), hash(amount_key, is_capped, {", ".join(extra_keys)})
    """


def _build_sum_of_squares(column: str, scale: str) -> str:
    size = f"least(abs({column}::DOUBLE) / {scale}, {_MAX_SQUARED_NUMBER})"
    total = f"sum(if({column} = 0, 0, ({size} * {size})::DECIMAL(38, 12)))::DOUBLE"
    return f"{total} * {scale} * {scale}"
