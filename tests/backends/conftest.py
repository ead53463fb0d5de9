import os

import pytest

from tests.ray_cluster import Cluster


@pytest.fixture(scope="module")
def two_nodes():
    pytest.importorskip("ray")
    with Cluster() as cluster:
        cluster.add("head", cpus=1, gpus=1)
        cluster.second = cluster.add("second", cpus=2, gpus=2)
        yield cluster


@pytest.fixture
def cluster(two_nodes, _isolated):
    os.environ.update(two_nodes.environment)
    return two_nodes
