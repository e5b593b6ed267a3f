"""A fixture for test files that collect garbage often, as every `PeakMeter` does."""

import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Keep the collector from walking the imported frameworks, which takes up to a second."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()
