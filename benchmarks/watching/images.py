"""Loops as the tutorials write them: GANs, diffusion and adversarial training, on drawn discs."""

import torch
from torch import Tensor, nn
from torch.nn import functional

SIZE, NOISE = 16, 16


def discs(count: int) -> tuple[Tensor, Tensor]:
    """Images between -1 and 1, and the quadrant in which each has its disc."""
    x, y, radius = torch.rand(3, count, 1, 1, 1)
    axis = torch.linspace(0, 1, SIZE)
    distance = ((axis - x).square() + (axis[:, None] - y).square()).sqrt()
    quadrants = 2 * (x > 0.5) + (y > 0.5)
    return torch.tanh(20 * (0.15 + 0.2 * radius - distance)), quadrants.flatten()


def classifier(outputs: int) -> nn.Module:
    first, second = nn.Conv2d(1, 32, 4, 2, 1), nn.Conv2d(32, 64, 4, 2, 1)
    convolutions = first, nn.LeakyReLU(0.2), second, nn.LeakyReLU(0.2)
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(64 * 16, outputs))


def generator(width: int) -> nn.Module:
    return nn.Sequential(
        *(nn.ConvTranspose2d(NOISE, width, 4, bias=False), nn.BatchNorm2d(width), nn.ReLU()),
        *(nn.ConvTranspose2d(width, 16, 4, 2, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.ConvTranspose2d(16, 1, 4, 2, 1), nn.Tanh()),
    )


def _adam(model: nn.Module, lr: float) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), lr, betas=(0.5, 0.999))


def dcgan(steps: int) -> None:
    """The generator is the larger model, so it is the one that is watched."""
    critic, maker = classifier(1), generator(128)
    critics_optimizer, makers_optimizer = _adam(critic, 2e-4), _adam(maker, 2e-4)
    for _ in range(steps):
        critic.zero_grad()
        functional.softplus(-critic(discs(32)[0])).mean().backward()
        fake = maker(torch.randn(32, NOISE, 1, 1))
        functional.softplus(critic(fake.detach())).mean().backward()
        critics_optimizer.step()
        maker.zero_grad()
        functional.softplus(-critic(fake)).mean().backward()
        makers_optimizer.step()


def wgan(steps: int) -> None:
    """With a gradient penalty. The critic is watched, and steps three times as often."""
    critic, maker = classifier(1), generator(32)
    critics_optimizer, makers_optimizer = _adam(critic, 2e-4), _adam(maker, 2e-4)
    for step in range(steps):
        critics_optimizer.zero_grad()
        real, fake = discs(32)[0], maker(torch.randn(32, NOISE, 1, 1)).detach()
        between = real.lerp(fake, torch.rand(32, 1, 1, 1)).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        penalty = (slope.flatten(1).norm(dim=1) - 1).square().mean()
        (critic(fake).mean() - critic(real).mean() + 10 * penalty).backward()
        critics_optimizer.step()
        if step % 3 == 0:
            makers_optimizer.zero_grad()
            (-critic(maker(torch.randn(32, NOISE, 1, 1))).mean()).backward()
            makers_optimizer.step()


def diffusion(steps: int, batch: int) -> None:
    """DDPM's loss, which depends on the time that is drawn by a factor of 100."""
    layers = [nn.Conv2d(2, 32, 3, padding=1)]
    for width in (32, 32, 1):
        layers += [nn.GroupNorm(4, 32), nn.SiLU(), nn.Conv2d(32, width, 3, padding=1)]
    model = nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    kept = torch.cumprod(1 - torch.linspace(1e-4, 0.02, 1000), 0)
    for _ in range(steps):
        images, times = discs(batch)[0], torch.randint(1000, (batch, 1, 1, 1))
        noise = torch.randn_like(images)
        noisy = kept[times].sqrt() * images + (1 - kept[times]).sqrt() * noise
        predicted = model(torch.cat([noisy, (times / 1000).expand_as(noisy)], 1))
        functional.mse_loss(predicted, noise).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def adversarial(steps: int) -> None:
    """Three steps of PGD on the images, and then a step of the model on the result."""
    model = classifier(4)
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
    for _ in range(steps):
        images, labels = discs(16)
        change = torch.zeros_like(images, requires_grad=True)
        for _ in range(3):
            functional.cross_entropy(model(images + change), labels).backward()
            change.data += 0.03 * change.grad.sign()
            change.grad = None
        optimizer.zero_grad()
        functional.cross_entropy(model(images + change.detach()), labels).backward()
        optimizer.step()
