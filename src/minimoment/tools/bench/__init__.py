"""Measure the optimizers: `minimoment bench` times a step, and `minimoment compare` trains a model.

Both commands use `flags.py`, `optimizer_choice.py` (with `torch_muon.py`) and `devices.py`.

- For `bench`, read `bench.py`. It takes its parameters from `shapes.py`, and other projects'
  optimizers from `third_party.py`.
- For `compare`, read `compare.py`. It reads the text (`data.py`), finds the model (`models.py`),
  makes the batches (`batches.py`) and trains once with each optimizer (`training.py`). `plot.py`
  draws the result.
"""
