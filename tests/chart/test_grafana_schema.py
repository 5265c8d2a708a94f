"""The dashboard fits the models of Grafana's foundation SDK, which is as near as the tests come to
Grafana."""

import copy
import enum
import importlib
import json
import typing

import pytest
from scraping import Dashboard

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def model():
    pytest.importorskip("grafana_foundation_sdk")
    importlib.import_module("grafana_foundation_sdk.cog.plugins").register_default_plugins()
    return importlib.import_module("grafana_foundation_sdk.models.dashboard").Dashboard


def unknown_keys(given, kept, path=""):
    """The SDK drops them in silence."""
    if isinstance(given, dict):
        for key, value in given.items():
            if key in kept:
                yield from unknown_keys(value, kept[key], f"{path}/{key}")
            elif value is not None:
                yield f"{path}/{key}"
    elif isinstance(given, list):
        for each, other in zip(given, kept, strict=True):
            yield from unknown_keys(each, other, path)


def unknown_words(thing):
    """Nor does it check the values of its enums."""
    if isinstance(thing, list):
        for each in thing:
            yield from unknown_words(each)
    elif hasattr(thing, "to_json"):
        for name, hint in typing.get_type_hints(type(thing)).items():
            value, kinds = getattr(thing, name), typing.get_args(hint) or [hint]
            words = [word.value for kind in kinds if isinstance(kind, enum.EnumType) for word in kind]
            if words and isinstance(value, str) and value not in words:
                yield value
            yield from unknown_words(value)


def faults(model, dashboard):
    loaded = model.from_json(copy.deepcopy(dashboard))
    kept = json.loads(json.dumps(loaded, default=lambda each: each.to_json()))
    return {*unknown_keys(dashboard, kept), *unknown_words(loaded)}


def test_the_sdk_knows_every_key_and_every_word(model, chart):
    assert faults(model, Dashboard(chart).json) == set()


def test_mistakes_would_be_found(model, chart):
    dashboard = Dashboard(chart)
    dashboard.panels["Workers"]["options"]["textMode"] = "both"
    dashboard.panels["Errors"]["targets"][0]["legend"] = "a"
    dashboard.panels["Errors"]["fieldConfig"]["defaults"]["units"] = "s"
    expected = {"both", "/panels/targets/legend", "/panels/fieldConfig/defaults/units"}
    assert faults(model, dashboard.json) == expected
