"""A user's script, which knows nothing of minimoment: `script.py CASE MODEL [Trainer's flags]`."""

import random
import sys

import numpy as np
import torch
import transformers as hf
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence


def texts(count=6, longest=192):
    lengths = [longest, *random.Random(0).sample(range(8, longest // 2), count - 1)]
    return [{"input_ids": [5 + index % 90 for index in range(length)]} for length in lengths]


def pad(rows):
    tokens = pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    labels = tokens.masked_fill(tokens == 0, -100)
    return {"input_ids": tokens, "attention_mask": tokens.ne(0).long(), "labels": labels}


def sft(name, args):
    return hf.Trainer(hf.AutoModelForCausalLM.from_pretrained(name), args, pad, texts())


def long_texts(name, args):
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    return hf.Trainer(model, args, pad, texts(1000, longest=4096))


def lora(name, args):
    import peft

    config = peft.LoraConfig(r=32, target_modules="all-linear", modules_to_save=["lm_head"])
    model = peft.get_peft_model(hf.AutoModelForCausalLM.from_pretrained(name), config)
    return hf.Trainer(model, args, pad, texts())


def dpo(name, args):
    def log_probs(model, batch):
        logits = model(batch["input_ids"], batch["attention_mask"]).logits[:, :-1]
        picked = logits.log_softmax(-1).gather(-1, batch["input_ids"][:, 1:, None])[..., 0]
        return (picked * batch["attention_mask"][:, 1:]).sum(-1)

    class PreferenceTrainer(hf.Trainer):
        def compute_loss(self, model, inputs, **_):
            with torch.no_grad():
                reference = log_probs(self.ref_model, inputs)
            chosen, rejected = (log_probs(model, inputs) - reference).chunk(2)
            self.log({"accuracy": (chosen > rejected).float().mean().item()})
            return -functional.logsigmoid(0.1 * (chosen - rejected)).mean()

    model, reference = (hf.AutoModelForCausalLM.from_pretrained(name) for _ in range(2))
    trainer = PreferenceTrainer(model, args, lambda rows: pad(rows + rows[::-1]), texts())
    trainer.ref_model = reference.to(args.device)
    return trainer


def custom_loss(name, args):
    """Distils every layer's hidden states, from a teacher that only a closure holds."""
    student, teacher = (hf.AutoModelForCausalLM.from_pretrained(name) for _ in range(2))
    student.get_input_embeddings().requires_grad_(False)

    class Distiller(hf.Trainer):
        def compute_loss(self, model, inputs, **_):
            kept = inputs.pop("labels") != -100
            ours = model(**inputs, output_hidden_states=True)
            with torch.no_grad():
                theirs = teacher(**inputs, output_hidden_states=True)
            pairs = zip(ours.hidden_states, theirs.hidden_states, strict=True)
            loss = sum(functional.mse_loss(*pair) for pair in pairs)
            logs = ours.logits[kept].log_softmax(-1), theirs.logits[kept].softmax(-1)
            loss = loss + functional.kl_div(*logs, reduction="batchmean")
            assert loss.isfinite().all()
            return loss

    return Distiller(student, args, pad, texts())


def vision_language(name, args):
    from PIL import Image

    model = hf.AutoModelForImageTextToText.from_pretrained(name)
    images, config = hf.CLIPImageProcessorPil.from_pretrained(name), model.config
    patches = (config.vision_config.image_size // config.vision_config.patch_size) ** 2

    def collate(rows):
        batch = pad([{"input_ids": [3] * patches + row["input_ids"]} for row in rows])
        return batch | images([Image.new("RGB", (300, 200)) for _ in rows], return_tensors="pt")

    return hf.Trainer(model, args, collate, texts(longest=64))


def whisper(name, args):
    features = hf.WhisperFeatureExtractor(chunk_length=4)

    def collate(rows):
        sounds = [np.zeros(100 * len(row["input_ids"])) for row in rows]
        batch = features(sounds, sampling_rate=16000, return_tensors="pt")
        return {**batch, "labels": pad(rows)["labels"]}

    args.remove_unused_columns = False
    model = hf.WhisperForConditionalGeneration.from_pretrained(name)
    return hf.Trainer(model, args, collate, texts(longest=64))


def build(case, name, *flags):
    (args,) = hf.HfArgumentParser(hf.TrainingArguments).parse_args_into_dataclasses(list(flags))
    return globals()[case](name, args)


if __name__ == "__main__":
    build(*sys.argv[1:]).train()
