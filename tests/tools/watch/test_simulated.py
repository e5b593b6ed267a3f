"""A watch on the simulated GPU, which refuses mixed devices and spoils a copy read too early."""

import pytest
import torch

import minimoment as mm
from tests.tools.watch import kit


@pytest.mark.parametrize("offload", [False, True])
def test_a_batch_with_no_labels_is_named(tmp_path, second_device, offload):
    model = kit.build() if offload else kit.build().to("sim:0")
    optimizer = mm.AdamFactored(model, lr=1e-3)
    if offload:
        mm.layerwise(model, optimizer, offload=True, device="sim:0", gpu_memory=1 << 30)
    handle = mm.watch(model, optimizer, tmp_path, every=2)
    for step in range(1, 5):
        for part in range(2):
            tokens = kit.batch(step, part).to("sim:0")
            labels = torch.full_like(tokens, -100) if (step, part) == (3, 1) else tokens
            model(input_ids=tokens, labels=labels, use_cache=False).loss.backward()
        if not offload:
            torch.nn.utils.clip_grad_norm_(model.lm_head.parameters(), 0.01)
        optimizer.step()
        optimizer.zero_grad()
    handle.remove()
    (finding,) = kit.findings(tmp_path)
    assert (finding["rule"], finding["step"]) == ("non-finite-loss", 3)
    assert "micro-batch 2 of 2 on rank 0 (2 sequences of length 8; 0 labels)" in finding["message"]
    assert not any("weights_changed" in x.flags for x in kit.read_run(tmp_path).records().values())
    assert not second_device.races
