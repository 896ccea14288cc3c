"""Reading the orders that an experiment was credited with."""


def get_order_totals(api):
    """Let the windows pass. Return the number of trials that converted, and their revenue."""
    api.advance_past_window()
    offers = api.get_report()["offers"]
    return sum(offer["conversions"] for offer in offers), sum(offer["value"] for offer in offers)
