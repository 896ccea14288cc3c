import numpy as np
import pytest

from leafwise.simulation.builtin_markets import create_coupons_market
from leafwise.simulation.market import resize_market
from leafwise_services.campaigns.demo import run_demo
from leafwise_services.campaigns.driver import run_embedded_campaign


def test_demo_sends_amounts_and_delays():
    market = resize_market(create_coupons_market(), 2500, 2)
    with run_embedded_campaign(market.experiment, seed=0) as campaign:
        result = run_demo(campaign, market, seed=0)
    report = result.report
    # The demo's total is of uncapped amounts.
    assert report.profit == pytest.approx(result.money, rel=0.02)
    assert report.events.accepted == sum(batch.conversions for batch in result.batches)
    # The first offer's median delay is 2% of the window, and the last one's is 8%.
    first_share, *_, last_share = (
        np.interp(0.04 * curve.ages[-1], curve.ages, curve.visible_shares)
        for curve in report.delays
    )
    assert last_share < 0.5 < first_share
