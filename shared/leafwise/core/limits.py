"""Limits on the size of specs, requests and files. Larger input is rejected."""

MAX_COVARIATES = 64
MAX_LEVELS = 256
MAX_CART_LEVELS = 19  # a split on an unordered covariate tries every subset of its levels
MAX_OFFERS = 100
MAX_BEST_OFFER_CANDIDATES = 1_000  # offers under `objective: best_offer`
MAX_BEST_OFFER_BATCHES = 200
MAX_TARGETED_COMBINATIONS = 256  # combinations of `targeted_only` levels
MAX_SECONDARY_GOALS = 10
MAX_ID_BYTES = 256
MAX_LINKED_IDS = 100  # in one alias set, so that a shared computer cannot link all its users
MAX_BODY_BYTES = 1 << 20
MAX_BULK_BODY_BYTES = 8 << 20
MAX_BULK_ITEMS = 10_000
MAX_JSON_DEPTH = 32
MAX_HEADER_BYTES = 64 << 10
MAX_JSON_VALUES = 1_000_000
MAX_JSON_CONTAINERS = 200_000  # objects and lists in one body
MAX_FILE_BYTES = 5 << 30
MAX_MONEY_AMOUNT = 1e12
