"""One server with keys for a module, and a new experiment on it for each test."""

from itertools import count

import pytest

from leafwise_services.runtime.api_keys import create_key
from support.api_client import run_embedded_services

_SCOPES_BY_KEY_NAME = {
    "track": ["track"],
    "decide": ["decide"],
    "server": ["decide", "track"],
    "admin": ["admin"],
}
_experiment_numbers = count()


@pytest.fixture(scope="module")
def api_and_keys(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    keys = {
        name: create_key(directory / "keys.json", frozenset(scopes), name)[1]
        for name, scopes in _SCOPES_BY_KEY_NAME.items()
    }
    with run_embedded_services(directory, origins=["https://shop.example"]) as api:
        yield api, keys


@pytest.fixture
def keys(api_and_keys):
    return api_and_keys[1]


@pytest.fixture
def shop(api_and_keys, keys):
    """An admin's client of a new experiment, whose name is its goal and prefixes its unit ids."""
    api = api_and_keys[0].with_key(keys["admin"])
    shop = api.for_experiment(f"shop{next(_experiment_numbers)}")
    shop.apply_spec(goal=shop.name)
    return shop
