"""The tests of `minimoment.paddle`. Each file skips itself where Paddle is not installed."""

import pytest


@pytest.fixture(autouse=True)
def fresh_names():
    """Paddle numbers parameters from a global counter, and keeps their state by name."""
    paddle = pytest.importorskip("paddle")
    with paddle.utils.unique_name.guard():
        yield
