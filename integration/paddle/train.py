"""A user's script, which knows nothing of minimoment: train a tiny Llama, then resume it.

Its argument is a JSON list of cases, each with the Trainer's argument `file` and perhaps more
`flags`, `lora` and a `half` dtype. What it saw goes to result.json in each case's output folder.
"""

import json
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import paddle

PACKAGE = "paddlenlp" if find_spec("paddlenlp") else "paddleformers"
trainers, models, peft = (
    import_module(f"{PACKAGE}.{name}") for name in ("trainer", "transformers", "peft")
)
# paddleformers calls this when it accumulates, and it fails on a CPU.
paddle.device.synchronize = lambda *_: None
SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


class Counting(paddle.io.Dataset):
    """Each token is one more than the last."""

    def __len__(self):
        return 256

    def __getitem__(self, index):
        tokens = (np.arange(9) + 7 * index) % SIZES["vocab_size"]
        return {"input_ids": tokens[:-1], "labels": tokens[1:]}


class Losses(trainers.TrainerCallback, list):
    norms = ()

    def on_log(self, args, state, control, logs=None, **kwargs):
        self.extend([logs["loss"]] if "loss" in logs else [])
        self.norms = [*self.norms, logs["grad_norm"]] if "grad_norm" in logs else self.norms


def keep_in_16_bits(layer, name, dtype):
    """What AMP O2 amounts to, which does nothing on a CPU: cast in each forward pass."""
    parameter, forward = layer._parameters[name], layer.forward
    layer._transform(parameter, None, getattr(paddle, dtype), True)

    def cast_forward(*args, **kwargs):
        layer._parameters[name] = parameter.astype("float32")
        try:
            return forward(*args, **kwargs)
        finally:
            layer._parameters[name] = parameter

    layer.forward = cast_forward


def build(lora, half):
    paddle.utils.unique_name.switch()
    paddle.seed(0)
    config = models.LlamaConfig(**SIZES)
    config.fuse_attention_qkv, config.fuse_rms_norm = PACKAGE == "paddlenlp", False
    model = models.LlamaForCausalLM(config)
    if lora:
        targets = peft.LoRAConfig(target_modules=[".*_proj"], r=4, lora_alpha=8, dtype="float32")
        model = peft.LoRAModel(model, targets)
        model.mark_only_lora_as_trainable()
    for path, layer in model.named_sublayers() if half else ():
        if path.endswith("up_proj"):
            keep_in_16_bits(layer, "lora_B" if lora else "weight", half)
    return model


def run(arguments, lora, half, checkpoint=None):
    model, losses = build(lora, half), Losses()
    trainer = trainers.Trainer(model, args=arguments, train_dataset=Counting(), callbacks=[losses])
    trainer.train(resume_from_checkpoint=checkpoint)
    weights = {name: p.astype("float32").numpy() for name, p in model.named_parameters()}
    return trainer.optimizer, losses, weights


def main(file, options):
    parser = trainers.PdArgumentParser(trainers.TrainingArguments)
    sys.argv[1:] = [file, *options.get("flags", [])]
    (arguments,) = parser.parse_json_file_and_cmd_lines()
    if options.get("no fleet"):  # The flex loader expects a fleet and a GPU, with any optimizer.
        paddle.distributed.fleet.get_hybrid_communicate_group = lambda: None
        paddle.Tensor.cuda = lambda tensor, *_: tensor
    folder, variant = Path(arguments.output_dir), (options.get("lora"), options.get("half"))
    optimizer, losses, unbroken = run(arguments, *variant)
    _, later, resumed = run(arguments, *variant, checkpoint=str(folder / "checkpoint-4"))
    while hasattr(optimizer, "_inner_opt"):
        optimizer = optimizer._inner_opt
    state = optimizer.state_dict()
    result = {
        "class": f"{type(optimizer).__module__}.{type(optimizer).__name__}",
        "momentum": sorted({str(t.dtype) for key, t in state.items() if "moment1" in key}),
        "masters": len(state.get("master_weights", ())),
        "losses": losses,
        "norms": losses.norms,
        "steps": sorted(
            {int(t[1]) for key, t in state.items() if "beta1_pow" in key and t.size > 1}
        ),
        "resumed losses": later,
        "differ": [name for name in unbroken if not np.array_equal(unbroken[name], resumed[name])],
    }
    if hasattr(optimizer, "describe"):
        result["blocks"] = {row.name: row.blocks for row in optimizer.describe()}
    if paddle.distributed.get_rank() == 0:
        (folder / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    for case in json.loads(Path(sys.argv[1]).read_text()):
        main(case.pop("file"), case)
