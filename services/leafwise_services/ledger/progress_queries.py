"""The SQL that counts the open batch's trials."""

from leafwise_services.ledger.outcome_queries import REPEATED_TRIALS
from leafwise_services.ledger.trial_queries import ALL_ROWS, IS_RECENT, IS_STICKY

_PROGRESS = """
    SELECT count(*) FILTER (batch = $batch), count(*) FILTER (batch = $batch AND mature),
        count(*) FILTER (mature), count(*) FILTER (batch < $batch AND is_sticky AND NOT mature),
        min(started_at) FILTER (batch = $batch)
    FROM (SELECT *, matures_at <= $as_of AS mature FROM ({}))
    WHERE batch = $batch OR matures_at > $fitted_as_of
"""
_SINGLE_TRIALS = f"""
    SELECT batch, logged_at AS started_at, logged_at + $window AS matures_at,
        {IS_STICKY} AS is_sticky
    FROM (FROM ({ALL_ROWS}) WHERE {IS_RECENT}) ANTI JOIN repeated USING (unit) WHERE is_first
"""
PROGRESS = _PROGRESS.format(_SINGLE_TRIALS)
# A no-offer assignment that lasts one batch counts once, a window after its first decision.
PROGRESS_WITH_REPEATS = _PROGRESS.format(f"""
    {_SINGLE_TRIALS}
    UNION ALL
    SELECT batch, started_at, matures_at, true FROM ({REPEATED_TRIALS})
    UNION ALL
    SELECT batch, started_at, started_at + $window, false FROM no_offer_trials WHERE is_start
""")

# Each trial has a row in its batch, and a row whose window closes when the trial matures.
PROGRESS_UPPER_BOUND = _PROGRESS.format(f"""
    SELECT coalesce(open_batch, $batch) AS batch, logged_at AS started_at,
        logged_at + $window AS matures_at, true AS is_sticky
    FROM impressions WHERE experiment = $experiment AND {IS_RECENT}
""")
