"""Time one optimizer step on PaddleNLP's Llama, against Paddle's and PaddleNLP's optimizers.

The optimizers take turns, so that a busy machine slows them all. It exits with 1 below a target.
"""

import os
import statistics
import sys
import tempfile
import time

import paddle
from paddlenlp.trainer import Trainer, TrainerCallback, TrainingArguments
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM
from paddlenlp.utils.optimizer import AdamWMini
from rich.console import Console
from rich.table import Table

import minimoment
import minimoment.paddle as mp

ROUNDS, WARM_UP = 15, 2
OURS = "minimoment AdamMini"
TARGETS = {"paddle.optimizer.AdamW": 2.0, "PaddleNLP adamw_mini": 5.0}
TRAINER_TARGET = 1.5


def contenders(model, clip):
    plain = {"parameters": model.parameters(), "grad_clip": clip}
    ours = {"parameters": model, "grad_clip": clip}
    return {
        "paddle.optimizer.AdamW": paddle.optimizer.AdamW(**plain),
        "PaddleNLP adamw_mini": AdamWMini(**plain),
        OURS: mp.AdamMini(**ours),
        'minimoment AdamMini, moments="fp32"': mp.AdamMini(**ours, moments="fp32"),
        "minimoment AdamFactored": mp.AdamFactored(**ours),
        "minimoment AdamW": mp.AdamW(**ours),
    }


def measure(optimizers):
    """The median milliseconds of each one's step."""
    times = {name: [] for name in optimizers}
    for _ in range(WARM_UP + ROUNDS):
        for name, optimizer in optimizers.items():
            start = time.perf_counter()
            optimizer.step()
            times[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(each[WARM_UP:]) for name, each in times.items()}


def in_the_trainer(model):
    """The median milliseconds from the real Trainer's clip to the end of its step."""
    times = {"adamw": [], "adamw_factored": []}

    class Timer(TrainerCallback):
        def on_optimizer_begin(self, *_, **__):
            self.start = time.perf_counter()

        def on_optimizer_end(self, args, state, *_, **__):
            if state.global_step >= WARM_UP:
                times[args.optim.value].append(1e3 * (time.perf_counter() - self.start))

    minimoment.register()
    data = [{"input_ids": list(range(8)), "labels": list(range(8))}] * 64
    for optim in 3 * list(times):
        with tempfile.TemporaryDirectory() as folder:
            settings = {"max_steps": 7, "per_device_train_batch_size": 1, "save_strategy": "no"}
            args = TrainingArguments(folder, optim=optim, device="cpu", report_to=[], **settings)
            Trainer(model, args=args, train_dataset=data, callbacks=[Timer()]).train()
    return [statistics.median(each) for each in times.values()]


def state_bytes(optimizer):
    return sum(t.size * t.element_size() for t in optimizer.state_dict().values())


def main():
    paddle.set_device("cpu")
    paddle.seed(0)
    sizes = {"hidden_size": 512, "intermediate_size": 1376, "vocab_size": 8000}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=4, num_attention_heads=8))
    for parameter in model.parameters():
        parameter.grad = paddle.randn(parameter.shape) * 1e-3
    count = sum(parameter.size for parameter in model.parameters())
    plain = contenders(model, None)
    times, clipped = measure(plain), measure(contenders(model, paddle.nn.ClipGradByGlobalNorm(1.0)))

    title = f"{count:,} fp32 parameters, OMP_NUM_THREADS={os.environ['OMP_NUM_THREADS']}"
    table = Table("optimizer", "step, ms", "with clipping, ms", "state, bytes each", title=title)
    for name, optimizer in plain.items():
        figures = times[name], clipped[name], state_bytes(optimizer) / count
        table.add_row(name, *map(format, figures, (".1f", ".1f", ".2f")))
    Console().print(table)
    for name, target in TARGETS.items():
        print(f"{OURS} is {times[name] / times[OURS]:.1f}x as fast as {name} (target {target:g}x)")
    theirs, ours = in_the_trainer(model)
    print(f"In the Trainer, adamw takes {theirs:.1f} ms, and adamw_factored {ours:.1f} ms")
    is_slow = any(times[name] / times[OURS] < target for name, target in TARGETS.items())
    return is_slow or theirs / ours < TRAINER_TARGET


if __name__ == "__main__":
    sys.exit(main())
