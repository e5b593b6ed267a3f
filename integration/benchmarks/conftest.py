"""Tests of the scripts in benchmarks/, which `make test-benchmarks` runs."""

import pytest


@pytest.fixture
def children_without_onednn_bf16(monkeypatch):
    """Where it only emulates bf16, oneDNN keeps fp32 copies that dwarf a tiny model's plan."""
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
