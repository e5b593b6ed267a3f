"""Plans in which our optimizer steps in the backward pass. `test_measured.py` has real runs."""

import pytest
import torch

from minimoment.core.errors import InputError
from minimoment.tools.plan.changes import ChangeSearch
from tests.tools.plan.cases import IN_BACKWARD, plan_of, setup_of, write_model
from tests.tools.plan.known import known_model

GIB = 2**30


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model = known_model(tmp_path_factory.mktemp("models"), "Llama-3-8B")
    return f"--model {model} --batch_size 1 --gradient_accumulation_steps 8"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return f"--model {write_model(tmp_path_factory.mktemp('models'), 'qwen2')} --seq_len 8"


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["", "--bf16"])
@pytest.mark.parametrize(
    ("bits", "tokens", "most"), [(20, 1024, 21), (20, 2048, 22.5), (16, 2048, 19)]
)
def test_llama_3_8b_fits_one_card(llama, precision, bits, tokens, most):
    flags = f"{precision} --gradient_checkpointing --seq_len {tokens} {IN_BACKWARD}={bits}"
    plan = plan_of(llama, flags)
    assert bits / 8 * plan.parameters < plan.peak <= most * GIB
    assert plan.host_peak == 0
    assert any("rounding noise" in note for note in plan.notes) == (bits == 16)


@pytest.mark.slow
def test_with_few_tokens_the_largest_gradient_makes_the_peak(llama, tmp_path):
    flags = f"--gradient_checkpointing --seq_len 32 {IN_BACKWARD}=20"
    assert plan_of(llama, flags).at_peak["gradients"] >= 2 * 128256 * 4096
    tied = plan_of("--model", known_model(tmp_path, "Llama-3.2-3B"), flags)
    assert tied.peak - tied.between_steps >= 2 * (2 * 128256 * 3072)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "more"),
    [
        ("", "--gradient_checkpointing true"),
        ("--finetuning_type full --bf16", "--pure_bf16 true"),
        ("--tuner_type full --torch_dtype float32 --bf16", "--torch_dtype bfloat16"),
        ("--recompute --attn_implementation sdpa", "--bf16 true --fp16_opt_level O2"),
        ("--gradient_checkpointing --fp16", "--dtype float16"),
        ("--gradient_checkpointing --bf16 --zero_stage 2", "--deepspeed None --zero_stage None"),
        (
            "--gradient_checkpointing --bf16 --gpus 2",
            "--fsdp_version 2 --zero_stage 3 --dtype bfloat16 --bf16 false --mixed_precision no",
        ),
        ("--gpu_memory 56", None),
        ("--gpu_memory 16", None),
        ("--gradient_checkpointing --gpus 8", None),
    ],
)
def test_it_is_offered_where_nothing_milder_fits(llama, flags, more):
    words = llama, "--gpu_memory 24", flags
    plan = plan_of(*words)
    offer = ChangeSearch(setup_of(*words), plan).in_backward_change
    assert plan.fits is False
    assert (offer and offer.flags) == (more and f"{IN_BACKWARD}=20 {more}")
    if offer:
        assert plan_of(*words, offer.flags).peak == offer.plan.peak <= 24 * GIB


def test_float32_weights_get_a_note(small):
    flags = f"{small} {IN_BACKWARD}=16 --finetuning_type full"
    assert plan_of(flags).notes[-1].endswith("saving. Add --pure_bf16 true.")
    assert "docs/one-card.md" in plan_of(flags, "--pure_bf16").notes[-1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpus 2", "DDP.*FSDP2"),
        ("--zero_stage 2", "DeepSpeed.*FSDP2"),
        ("--fsdp_version 1", "FSDP1.*FSDP2"),
        ("--framework paddlenlp --gpus 2", "several Paddle ranks"),
        ("--optim_args step_in_backward=true,max_grad_norm=1", "max_grad_ratio=2"),
        ("--step_in_backward false", "contradicts .*--optim_args"),
    ],
)
def test_refusals(small, flags, message):
    with pytest.raises(InputError, match=message):
        plan_of(small, f"{IN_BACKWARD}=20", flags)


@pytest.mark.slow
@pytest.mark.parametrize("optim", ["adamw_factored", "adamw_mini"])
def test_the_scratch_is_what_the_gpus_tables_allocate(tmp_path, monkeypatch, optim):
    import minimoment as mm
    from minimoment.core.algorithms import CLASS_NAMES, OPTIM_NAMES
    from minimoment.kernels.gpu.tables import Tables
    from minimoment.step import kernel_cache
    from minimoment.tools.profiling.memory import tensor_bytes
    from tests.tools.plan.measure import build_model

    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 1}
    path = write_model(tmp_path, "llama", **sizes, vocab_size=16000)
    plan = plan_of(f"--model {path} --seq_len 8 {IN_BACKWARD}=20 --optim {optim}")
    allocated, build = [], kernel_cache.build_kernel

    def build_beside(backend, entries, ops):
        tables = Tables(entries, ops)
        programs = sum(each.summing.programs + each.updating.programs for each in tables.passes)
        allocated.append(tensor_bytes(tables.sums, tables._kept) + 12 * programs)
        return build(backend, entries, ops)

    monkeypatch.setattr(kernel_cache, "build_kernel", build_beside)
    model = build_model(plan.job)
    getattr(mm, CLASS_NAMES[OPTIM_NAMES[optim]])(model, momentum=False).step_in_backward()
    model(torch.zeros(1, 1, dtype=torch.int64)).logits.sum().backward()
    records = sum(allocated) - plan.at_peak["optimizer_temporaries"]
    assert 0 < records < 1500 * len([*model.parameters()])
