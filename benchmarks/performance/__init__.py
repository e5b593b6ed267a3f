"""Step time, start-up time and peak memory on a CPU. See docs/performance.md."""
