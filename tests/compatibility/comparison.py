"""Comparing current results with the release's. Additional fields and names are allowed."""

import math
import time

PROSE_FIELDS = frozenset({"summary", "notes"})  # only the type is compared
MESSAGE_FIELDS = frozenset({"message", "reason", "failure", "waiting"})  # nor is their text


# The endings of the released descriptions that no longer hold. The changelog has the first, and
# a call that gives an option still works when that option is not required.
CHANGED_DESCRIPTIONS = (".outcome default conversion", "--rates required")
# These experiments have no conversion, so their `outcome` is not settled.
UNSETTLED_NAMES = {(f"policy:{name}", ".policy.spec.outcome") for name in ("paused", "budget")}


def find_differences(expected, actual, path="", is_message=False):
    """Return a line for each value in `expected` that is missing or different in `actual`."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        differences = []
        for key, value in expected.items():
            if key not in actual:
                differences.append(f"{path}.{key} is missing")
            elif key not in PROSE_FIELDS or type(value) is not type(actual[key]):
                is_stored = ".history" in path  # a history's `reason` is data from the log
                has_message = key in MESSAGE_FIELDS and not is_stored
                differences += find_differences(value, actual[key], f"{path}.{key}", has_message)
        return differences
    if isinstance(expected, list) and isinstance(actual, list):
        if len(expected) != len(actual):
            return [f"{path}: expected {len(expected)} items, got {len(actual)}"]
        return [
            difference
            for index, pair in enumerate(zip(expected, actual, strict=True))
            for difference in find_differences(*pair, f"{path}[{index}]", is_message)
        ]
    if type(expected) is float and type(actual) in (int, float):
        # The relative tolerance would allow seconds in a Unix time.
        relative_tolerance = 1e-9 if abs(expected) < 1e9 else 1e-13
        is_equal = math.isclose(expected, actual, rel_tol=relative_tolerance, abs_tol=1e-9)
    elif is_message and isinstance(expected, str):
        is_equal = isinstance(actual, str)
    else:
        is_equal = expected == actual and isinstance(expected, bool) == isinstance(actual, bool)
    return [] if is_equal else [f"{path}: expected {expected!r}, got {actual!r}"]


def assert_matches(expected, actual):
    differences = find_differences(expected, actual)
    assert not differences, "\n".join([f"{len(differences)} differences:", *differences[:40]])


def assert_names_exist(expected, actual):
    """Both arguments map a group, such as a route, to a collection of names."""
    assert expected, "the snapshot is empty"
    missing = [f"{group} is missing" for group in expected if group not in actual]
    for group in expected.keys() & actual.keys():
        names = [name for name in expected[group] if not name.endswith(CHANGED_DESCRIPTIONS)]
        missing += [
            f"{group}: {name}"
            for name in names
            if name not in actual[group] and (group, name) not in UNSETTLED_NAMES
        ]
    assert not missing, "\n".join([f"{len(missing)} released names are missing:", *missing[:40]])


def wait_until(predicate, timeout_seconds=90):
    """Return the first truthy result of `predicate`, or its last result after the timeout."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := predicate()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return result
