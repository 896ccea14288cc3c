"""Projects the conversions of pending trials from the delays seen so far.

`docs/model.md` has the method. Start reading at `projection.py`.
"""

from leafwise.models.delays.projection import DelayFit, estimate_visible_shares, fit_delays

__all__ = ["DelayFit", "estimate_visible_shares", "fit_delays"]
