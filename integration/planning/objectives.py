"""Print the planned peaks of TRL's real trainers beside the measured ones, as a Markdown table.

It follows whichever release of TRL is installed, and saves the peaks for the tests, which have no
TRL. With an argument, it is one of the ranks.
"""

import json
import os
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import datasets
import tokenizers
import transformers
import trl
from trl.experimental import orpo

from benchmarks.gpu_report.trainer import build_model
from integration.planning.measured import print_table
from minimoment.tools.plan.job import TILING_TRL, installed_before
from tests.ranks import launch
from tests.tools.plan.cases import TRL_ONE_PROCESS, TRL_PEAKS, TRL_RANKS
from tests.tools.plan.measure import STEPS, measure, run_rank, training_arguments

_TRAINERS = {
    "sft": (trl.SFTTrainer, trl.SFTConfig),
    "dpo": (trl.DPOTrainer, trl.DPOConfig),
    "kto": (trl.KTOTrainer, trl.KTOConfig),
    "orpo": (orpo.ORPOTrainer, orpo.ORPOConfig),
    "reward": (trl.RewardTrainer, trl.RewardConfig),
    "grpo": (trl.GRPOTrainer, trl.GRPOConfig),
}


def build_tokenizer():
    """Each word is a token."""
    words = {word: number for number, word in enumerate(["<pad>", "<s>", "</s>", "a", "b"])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "a"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


def example(job, number):
    """The first of two sequences is as long as the job allows, and the other one a little less."""
    full, less = "b " * (job.seq_len - 9), "b " * (job.seq_len - 12)
    prompt = "a " * 8
    if job.objective == "grpo":
        return {"prompt": "a " * (job.seq_len - number % 2)}
    if job.objective == "orpo":  # Its trainer adds a token in front too.
        prompt = "a " * 7
    if job.objective == "sft":
        return {"text": prompt + full}
    if job.objective == "kto":
        return {
            "prompt": prompt,
            "completion": less if number % 2 else full,
            "label": number % 2 > 0,
        }
    return {"prompt": prompt, "chosen": full, "rejected": less}


def train(job, folder, deepspeed):
    trainer_class, config_class = _TRAINERS[job.objective]
    options, more = training_arguments(job, folder, deepspeed), {}
    if job.objective == "grpo":
        options |= {
            "num_generations": job.num_generations,
            "max_completion_length": job.completion_len,
            "generation_kwargs": {"min_new_tokens": job.completion_len},
            "beta": 0.04 * job.reference_model,
        }
        more["reward_funcs"] = lambda completions, **_: list(map(float, range(len(completions))))
    else:
        options["max_length"] = job.seq_len
    arguments = config_class(**options)
    if job.objective == "reward":
        config = transformers.AutoConfig.from_pretrained(job.model, num_labels=1)
        model = transformers.AutoModelForSequenceClassification.from_config(config)
    else:
        model = build_model(job)
        model.generation_config.use_cache = True  # as a published model has it
    count = STEPS * job.batch_size * job.gradient_accumulation_steps * job.gpus
    data = datasets.Dataset.from_list([example(job, number) for number in range(count)])

    def build_reference(*args, **kwargs):
        """Build a new model, since the meter does not see weights mapped from a file."""
        return build_model(job)

    module = sys.modules[trainer_class.__module__]
    with mock.patch.object(module, "create_model_from_path", build_reference, create=True):
        trainer = trainer_class(
            model, args=arguments, train_dataset=data, processing_class=build_tokenizer(), **more
        )
    trainer.train()
    return trainer.model, trainer.optimizer


def main():
    # A plan says that it does not follow the SFT loss of a TRL without tiles.
    tiles = not installed_before("trl", TILING_TRL)
    alone = [case for case in TRL_ONE_PROCESS if tiles or "--objective" in case.flags]
    with redirect_stdout(sys.stderr), tempfile.TemporaryDirectory() as folder:
        results = [measure(case, train=train) for case in alone]
        output, path = Path(folder, "results.json"), os.pathsep.join(sys.path)
        launch(2, "-m", __spec__.name, output, environment={"PYTHONPATH": path})
        results += json.loads(output.read_text())
    cases = alone + TRL_RANKS
    peaks = {str(c): result["measured"]["peak"] for c, result in zip(cases, results, strict=True)}
    saved = json.loads(TRL_PEAKS.read_text()) | {trl.__version__: peaks}
    TRL_PEAKS.write_text(json.dumps(saved, indent=1) + "\n")
    print(f"TRL {trl.__version__}\n")
    print_table(cases, results)


if __name__ == "__main__":
    if sys.argv[1:]:
        run_rank(sys.argv[1], TRL_RANKS, train)
    else:
        main()
