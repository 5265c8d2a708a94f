"""EndpointSlices, in the shapes that Kubernetes gives them."""

import msgspec
import pytest

from stoker.receiver.remote.discovery.k8s_slices import Slice, finding_in
from stoker_protocol.net.addresses import Service

CONTROL = [{"name": "data", "port": 2}, {"name": "control", "port": 1}]


def slice_of(*endpoints, ports=CONTROL, family="IPv4"):
    listed = [{"addresses": [host], "conditions": conditions} for host, conditions in endpoints]
    return {"metadata": {}, "addressType": family, "endpoints": listed or None, "ports": ports}


def finding(*slices):
    return finding_in(msgspec.convert(slices, list[Slice]), Service("ml", "pool"))


def places(*slices):
    return [str(place) for place in finding(*slices).endpoints]


@pytest.mark.parametrize(
    ("conditions", "used"),
    [
        (None, True),
        ({"ready": None, "terminating": None}, True),
        ({"ready": False}, False),
        ({"ready": False, "serving": True, "terminating": True}, False),
        ({"ready": True, "terminating": True}, False),
    ],
)
def test_only_ready_pods_that_are_staying_count(conditions, used):
    assert places(slice_of(("a", conditions))) == ["tcp://a:1"] * used


def test_slices_are_merged_and_each_pod_counts_once():
    empty, six = slice_of(ports=None), slice_of(("::1", {}), family="IPv6")
    assert places(six, slice_of(("b", {}), ("a", {})), empty, slice_of(("a", {}))) == [
        "tcp://a:1",
        "tcp://b:1",
    ]
    assert places(six, empty) == ["tcp://[::1]:1"]


def test_a_service_of_ones_own_needs_one_port_or_the_named_one():
    assert places(slice_of(("a", {}), ports=[{"port": 9}])) == ["tcp://a:9"]
    for ports in (None, [{"name": "x", "port": 1}, {"name": "y", "port": 2}]):
        assert "named control" in finding(slice_of(("a", {}), ports=ports)).problem.text


def test_a_service_without_pods_is_told_from_a_missing_one():
    assert "no running pod" in finding(slice_of(ports=None)).problem.text
    assert "no Service pool" in finding().problem.text
