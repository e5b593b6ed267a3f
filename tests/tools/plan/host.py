"""Import `large_host` into a test module whose advice must not depend on the machine."""

import pytest


@pytest.fixture(autouse=True)
def large_host(monkeypatch):
    monkeypatch.setattr("minimoment.tools.plan.changes.this_machines_memory", lambda: 256 * 2**30)
