import pytest
import yaml
from cluster_fixtures import connect, load, pod, serve, token_and_log  # noqa: F401
from scraping import CHART, render


@pytest.fixture(scope="session")
def chart():
    """The objects of the release ml/stoker with all its monitoring, by kind."""
    values = CHART / "values-kube-prometheus-stack.yaml"
    text = render("-f", values, "--set", "autoscaling.enabled=true,autoscaling.keda.enabled=true")
    return {each["kind"]: each for each in yaml.safe_load_all(text) if each}
