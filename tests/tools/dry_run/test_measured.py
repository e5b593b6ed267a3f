"""A dry run's peak against the same script's real run on the CPU."""

import shutil

import pytest
import transformers as hf

from tests.heap import frozen_heap  # noqa: F401
from tests.models import seeded, tiny_causal_lm
from tests.tools.dry_run import script
from tests.tools.dry_run.kit import SCRIPT, planned, real_peak

pytestmark = pytest.mark.slow
SIZES = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 5}


def llava(folder):
    hf.CLIPImageProcessorPil(size={"shortest_edge": 112}, crop_size=112).save_pretrained(folder)
    vision = hf.CLIPVisionConfig(**SIZES, num_attention_heads=4, image_size=112, patch_size=8)
    text = tiny_causal_lm("llama", **SIZES, vocab_size=2000).config
    config = hf.LlavaConfig(vision_config=vision, text_config=text, image_token_index=3)
    return seeded(hf.LlavaForConditionalGeneration, config)


def whisper(folder):
    sizes = {"layers": 4, "attention_heads": 4, "ffn_dim": 384}
    both = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    tokens = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    config = hf.WhisperConfig(
        vocab_size=2000, d_model=128, max_source_positions=200, **both, **tokens
    )
    return seeded(hf.WhisperForConditionalGeneration, config)


def llama(folder):
    return tiny_causal_lm("llama", **SIZES, vocab_size=2000)


@pytest.mark.parametrize(
    ("case", "model", "more", "shapes"),
    [
        ("sft", llama, "--activation_checkpointing", {"input_ids": [2, 192]}),
        ("dpo", llama, "", {"input_ids": [4, 192]}),
        ("lora", llama, "", {"input_ids": [2, 192]}),
        ("custom_loss", llama, "", {"input_ids": [2, 192]}),
        ("vision_language", llava, "", {"input_ids": [2, 260], "pixel_values": [2, 3, 112, 112]}),
        ("whisper", whisper, "", {"labels": [2, 64], "input_features": [2, 80, 400]}),
    ],
)
def test_the_peak_is_within_five_percent(tmp_path, case, model, more, shapes):
    model(tmp_path / "model").save_pretrained(tmp_path / "model")
    flags = f"--output_dir {tmp_path}/out --use_cpu --per_device_train_batch_size 2 {more}"
    words = [case, str(tmp_path / "model"), *flags.split(), "--num_train_epochs", "2"]
    real = real_peak(lambda: script.build(*words, "--save_strategy", "no").train())
    (tmp_path / "model" / "model.safetensors").unlink()
    shutil.rmtree(tmp_path / "out")

    report = planned(tmp_path, SCRIPT, *words)
    print(f"{case}: {report['per_device']['peak'] / real - 1:+.1%} of {real / 2**20:.1f} MiB")
    assert report["per_device"]["peak"] == pytest.approx(real, rel=0.05)
    assert report["longest_batch"]["shapes"] == shapes
    assert 0 in report["longest_batch"]["rows"]
    assert not report["not_understood"]
