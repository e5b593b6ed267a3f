"""The algorithms in float64, from their definitions. It shares no code with the product."""

import numpy as np


class Oracle:
    """One tensor. `rule` is "factored", or an array that gives each element its block's number."""

    def __init__(
        self, weight, rule, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=1e-2, ratio=None
    ):
        self.ratio, self.sizes = ratio, [0.0, 0.0]
        self.w = np.array(weight, np.float64)
        self.rule, self.lr, self.betas, self.eps, self.decay = rule, lr, betas, eps, weight_decay
        self.t, self.m, self.v, self.r, self.c = 0, 0.0, 0.0, 0.0, 0.0

    def step(self, gradient):
        g = np.array(gradient, np.float64)
        beta1, beta2 = self.betas
        rms, recent = np.sqrt(np.mean(g**2)), min(self.sizes[-2:])
        if self.ratio and np.mean(self.v) > 0:
            usual = max(np.sqrt(np.mean(self.v) / (1 - beta2**self.t)), recent)
            g = g * self.ratio * usual / max(rms, self.ratio * usual)
        if rms:
            self.sizes.append(rms)
        self.t += 1
        self.m = beta1 * self.m + (1 - beta1) * g
        if isinstance(self.rule, str):
            self.r = beta2 * self.r + (1 - beta2) * (g**2).mean(-1, keepdims=True)
            self.c = beta2 * self.c + (1 - beta2) * (g**2).mean(-2, keepdims=True)
            mean = self.c.mean(-1, keepdims=True)
            self.v = self.r * self.c / np.where(mean > 0, mean, 1)
        else:
            blocks = np.broadcast_to(self.rule, g.shape)
            sums = np.bincount(blocks.ravel(), (g**2).ravel())
            self.v = beta2 * self.v + (1 - beta2) * (sums / np.bincount(blocks.ravel()))[blocks]
        self.w = self.w * (1 - self.lr * self.decay) - self.lr * self.update(g)

    def update(self, g):
        beta1, beta2 = self.betas
        root = np.sqrt(self.v / (1 - beta2**self.t))
        limit = 10 if isinstance(self.rule, str) or not beta1 else np.inf
        return np.clip(self.m / (1 - beta1**self.t) / (root + self.eps), -limit, limit)


class MuonOracle(Oracle):
    """A hidden matrix whose rows are so many equal parts. Its v serves `ratio` alone."""

    def __init__(self, weight, parts=1, betas=(0.9, 0.999), muon_beta=0.95, **options):
        super().__init__(weight, "factored", betas=(muon_beta, betas[1]), **options)
        self.parts = parts

    def update(self, g):
        direction = self.betas[0] * self.m + (1 - self.betas[0]) * g
        return np.concatenate([orthogonalised(x) for x in np.split(direction, self.parts)])


def orthogonalised(matrix):
    """Newton-Schulz acts on each singular value alone."""
    u, s, vt = np.linalg.svd(matrix / max(np.linalg.norm(matrix), 1e-7), full_matrices=False)
    for _ in range(5):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    return 0.2 * np.sqrt(max(matrix.shape)) * (u * s) @ vt


def each_element(shape):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape)


def by_rows(count, width=1):
    return (np.arange(count) // width)[:, None]
