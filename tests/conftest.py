import os

import pytest
from hypothesis import HealthCheck, settings

from tests.kernels.gpu import running

# The tests run two at a time, and start ranks of their own.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="Run the contract suite on a real GPU.")
    parser.addoption(
        "--simulate",
        metavar="device|sm_NN",
        help="Run the contract suite on the second device: `portable`, or the PTX for this GPU.",
    )
    parser.addoption(
        "--all-cases",
        action="store_true",
        help="Interpret, simulate and compile every case, not a subset that covers each value.",
    )


def pytest_configure(config):
    # Triton reads this when it is imported, which torch may do at any time.
    os.environ["TRITON_INTERPRET"] = "0" if config.getoption("gpu") else "1"
    if name := config.getoption("simulate"):
        from tests.simulation import gpu

        config.simulated_driver = gpu.install(name)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in filter(running.uses_triton, items):
        item.add_marker(pytest.mark.slow)
    left_out = running.left_out(config, items)
    config.hook.pytest_deselected(items=[item for item in items if item in left_out])
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(params=["numba", "portable", "triton"])
def backend(request):
    """Each back end. A test that takes this belongs to the contract suite."""
    with running.placed(request.config, request.param):
        yield request.param


@pytest.fixture
def triton_device(request):
    """Where Triton runs, as torch's default device. Its own interpreter needs the CPU."""
    with running.placed(request.config, "triton"):
        yield running.device_of(request.config)


@pytest.fixture
def second_device():
    """The counters of the simulated device. The test runs only under `--simulate device`."""
    from tests.simulation.device import counters

    counters.reset()
    yield counters
    counters.reset()


@pytest.fixture
def any_gpu(request):
    """The name of a real GPU under `--gpu`, or of the simulated one under `--simulate device`."""
    running.placed(request.config, "triton")  # It skips the test without a GPU.
    if not request.config.getoption("simulate"):
        yield "cuda"
        return
    counters = request.getfixturevalue("second_device")
    yield "sim"
    assert not counters.races


@pytest.fixture
def simulated_gpu(request):
    """The interpreter's `Driver`. The test runs only under `--simulate sm_NN`."""
    with running.placed(request.config, "triton"):
        yield request.config.simulated_driver


@pytest.fixture
def exact_muon(monkeypatch):
    """Newton-Schulz in fp32 on any machine, so that a comparison sees the other rounding alone."""
    import torch

    monkeypatch.setattr(
        "minimoment.torch.muon.newton_schulz.working_dtype", lambda _: torch.float32
    )
