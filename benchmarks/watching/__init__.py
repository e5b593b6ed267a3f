"""The measurements of `watch` in docs/testing.md.

cost.py         the time and memory that a watch adds
__main__.py     trains each sound and each faulty run under `minimoment run --watch`, and scores it
train.py        the program of one such run
sound.py        the runs that must raise no alarm
faults.py       the planted faults, and what the report must say of each
language.py     the data and the Trainer of the language models
images.py       GANs, diffusion and adversarial training, on drawn images
"""
