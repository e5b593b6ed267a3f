"""The loop of diffusers' text-to-image scripts, with its own UNet, noise and rate schedules."""

import pytest
import torch
from accelerate import Accelerator
from diffusers import DDPMScheduler, UNet2DConditionModel
from diffusers.optimization import get_scheduler
from peft import LoraConfig

import minimoment as mm


def prepare(lora):
    torch.manual_seed(0)
    unet = UNet2DConditionModel(
        block_out_channels=(16, 32),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=16,
        norm_num_groups=8,
    ).to(memory_format=torch.channels_last)
    if lora:
        unet.requires_grad_(False)
        unet.add_adapter(LoraConfig(r=4, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    trained = filter(lambda weight: weight.requires_grad, unet.parameters())
    optimizer_cls = mm.AdamFactored
    optimizer = optimizer_cls(trained, lr=2e-3, betas=(0.9, 0.999), weight_decay=1e-2, eps=1e-8)
    schedule = get_scheduler("cosine", optimizer, num_warmup_steps=1, num_training_steps=10)
    accelerator = Accelerator(cpu=True)
    return accelerator, *accelerator.prepare(unet, optimizer, schedule)


def train(accelerator, unet, optimizer, schedule):
    torch.manual_seed(1)
    latents, noise, text = torch.randn(2, 4, 8, 8), torch.randn(2, 4, 8, 8), torch.randn(2, 3, 16)
    times = torch.tensor([100, 700])
    noisy = DDPMScheduler().add_noise(latents, noise, times)
    for _ in range(4):
        loss = torch.nn.functional.mse_loss(unet(noisy, times, text).sample, noise)
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        yield loss.item()


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_optimizer_cls_trains_and_resumes(lora, tmp_path):
    run = prepare(lora)
    first = list(train(*run))
    run[0].save_state(tmp_path)
    second = list(train(*run))
    assert second[-1] < first[0]
    resumed = prepare(lora)
    resumed[0].load_state(tmp_path)
    assert list(train(*resumed)) == second
