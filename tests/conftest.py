import os

import pytest
from hypothesis import HealthCheck, settings

# The tests run two at a time, and start ranks of their own.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


@pytest.fixture(params=["numba", "portable"])
def backend(request):
    """Each back end. A test that takes this belongs to the contract suite."""
    return request.param
