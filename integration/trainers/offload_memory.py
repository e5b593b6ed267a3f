"""`offload_memory.py FOLDER OPTIM_ARGS [CHECKPOINT]`: the host's peaks in a Trainer run, as JSON.

The model is in FOLDER/model. Each peak is in bytes a parameter, beyond what the imports take.
`resident` counts the pages of mapped files too, which Linux drops when it needs the memory.
"""

import json
import re
import sys
import threading
import time
from pathlib import Path

from transformers import AutoModelForCausalLM, Trainer, TrainerCallback

import minimoment as mm
from tests.models import tiny_qwen2
from tests.trainers.common import arguments, dataset


def status(key):
    return 1024 * int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


class Peaks(TrainerCallback):
    """Linux keeps the peak of the resident memory. That of the anonymous part is sampled."""

    def __init__(self):
        self.found, self._anonymous = {}, 0
        self._base = {"resident": status("VmRSS"), "anonymous": status("RssAnon")}
        self.end("imports")
        threading.Thread(target=self._sample, daemon=True).start()

    def _sample(self):
        while True:
            self._anonymous = max(self._anonymous, status("RssAnon"))
            time.sleep(0.002)

    def end(self, phase):
        peaks = {"resident": status("VmHWM"), "anonymous": max(self._anonymous, status("RssAnon"))}
        self.found[phase] = {kind: peak - self._base[kind] for kind, peak in peaks.items()}
        Path("/proc/self/clear_refs").write_text("5")
        self._anonymous = 0

    def on_train_begin(self, *_, **__):
        self.end("resume")

    def on_step_end(self, *_, **__):
        self.end("step")

    def on_save(self, *_, **__):
        self.end("save")

    def on_train_end(self, *_, **__):
        self.end("best model")


folder, optim_args, *checkpoint = sys.argv[1:]
mm.register()
settings = {"optim": "adamw_factored", "optim_args": optim_args, "gradient_accumulation_steps": 1}
settings |= {"per_device_train_batch_size": 1, "max_steps": 2}
# A first run loads the kernels and whatever is imported late.
Trainer(tiny_qwen2().bfloat16(), arguments(folder, **settings), train_dataset=dataset(4)).train()

settings |= {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 1, "eval_steps": 1}
args = arguments(folder, load_best_model_at_end=True, **settings)
peaks = Peaks()
model = AutoModelForCausalLM.from_pretrained(Path(folder, "model"), dtype="auto")
trainer = Trainer(model, args, train_dataset=dataset(4), eval_dataset=dataset(4, size=1))
peaks.end("load")
trainer.add_callback(peaks)
trainer.train(*checkpoint)
size = model.num_parameters()
print(
    json.dumps({p: {k: round(v / size, 2) for k, v in f.items()} for p, f in peaks.found.items()})
)
