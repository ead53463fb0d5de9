import os

import pytest

from tests.ray_cluster import Cluster


@pytest.fixture(scope="module")
def two_nodes():
    pytest.importorskip("ray")
    head, second = {"num_cpus": 1, "num_gpus": 1}, {"num_cpus": 2, "num_gpus": 2}
    with Cluster(head=head, second=second) as cluster:
        yield cluster


@pytest.fixture
def cluster(two_nodes, _isolated):
    os.environ.update(two_nodes.environment)
    return two_nodes
