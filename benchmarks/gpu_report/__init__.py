"""What minimoment does on a GPU, in one run. See docs/gpu-report.md."""
