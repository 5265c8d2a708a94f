"""Which pods are homes, for cached samples and shared tasks."""

from collections.abc import Iterator

from stoker.receiver.remote.members import Members
from stoker.receiver.remote.roster import Roster

LOCAL = "this machine"
# All ranks of a Cached use the same pods, up to this many, so that their memory adds up.
MOST_HOMES = 256
CANNOT_SHARE = "runs an older Stoker, which computes each trainer's batches by themselves despite share=True"


def homes_among(cluster: Members, roster: Roster) -> Iterator[str]:
    """A pod that is still setting up, or is quiet for a moment, stays one. Or the others would fill their
    caches, which never drop a sample, with its samples."""
    if roster.has_local:
        yield LOCAL
    for place in roster.chosen(cluster.places):
        pod = cluster.pods.get(place)
        if pod and not (pod.problem or pod.draining or (pod in roster.leases and roster.leases[pod].fault)):
            yield str(pod)
