from cluster_fixtures import *  # noqa: F403
