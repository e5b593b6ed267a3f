"""The planner's parts: state against real optimizers, the trace, and the models that it takes."""

from dataclasses import replace

import pytest
import torch
import transformers

import minimoment as mm
from minimoment.core.algorithms import CLASS_NAMES, OPTIM_NAMES
from minimoment.core.errors import InputError
from minimoment.kernels.codecs.base import MOMENTS
from minimoment.kernels.codecs.remainder import REMAINDERS
from minimoment.step.backward import BUCKET_SHARE
from minimoment.tools.hf.models import build_on_meta, nearest_config
from minimoment.tools.plan.engines import simulate
from minimoment.tools.plan.job import build_job
from minimoment.tools.plan.planner import make_plan
from minimoment.tools.plan.tracing.trace import trace_pass
from minimoment.tools.profiling.memory import tensor_bytes
from minimoment.tools.runconfig import read_setup
from tests.tools.plan.cases import MODELS, plan_of, setup_of, write_model
from tests.tools.plan.known import known_model
from tests.tools.plan.measure import build_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def small(folder):
    return f"--model {write_model(folder, 'qwen2', num_hidden_layers=4, vocab_size=301)}"


@pytest.fixture(scope="module")
def llama(folder):
    return f"--model {known_model(folder, 'Llama-2-7B')}"


@pytest.mark.parametrize(
    ("more", "lifted"),
    [
        ("", True),
        ("flash_attention: true", False),
        ("plugins: [axolotl.integrations.cut_cross_entropy.CutCrossEntropyPlugin]", False),
    ],
)
def test_axolotl_keeps_embeddings_and_norms_in_fp32(small, tmp_path, more, lifted):
    (config := tmp_path / "a.yaml").write_text(f"base_model: {small.split()[1]}\n{more}")
    plans = make_plan(build_job(read_setup([str(config)]))), plan_of(small, "--dtype bfloat16")
    extra = plans[0].largest["weights"] - plans[1].largest["weights"]
    assert extra == lifted * 2 * (301 + 2 * 4 + 1) * 128


def stepped(model, optimizer):
    for tensor in model.parameters():
        tensor.grad = torch.ones_like(tensor)
    optimizer.step()
    return tensor_bytes(optimizer)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("optim", ["adamw_mini", "adamw_factored", "adamw_16bit_moment"])
@pytest.mark.slow
def test_our_state_is_what_is_allocated(small, optim, dtype):
    flags = f"{small} --dtype {dtype} --optim {optim} --seq_len 8"
    model = build_model(plan_of(flags).job)
    for kind in (*({"moments": moments} for moments in MOMENTS), {"momentum": False}):
        for bits in REMAINDERS:
            options = {**kind, "master_bits": bits, "backend": "portable"}
            spelt = ",".join(f"{key}={value}" for key, value in options.items())
            sizes = plan_of(flags, "--optim_args", spelt).largest
            optimizer = getattr(mm, CLASS_NAMES[OPTIM_NAMES[optim]])(model, **options)
            assert sizes["optimizer_state"] + sizes["master_weights"] == stepped(model, optimizer)
            remainders = [state.get("remainder") for state in optimizer.state.values()]
            assert sizes["master_weights"] == tensor_bytes(remainders)


@pytest.mark.parametrize(
    ("engine", "share"),
    [("", 1), ("--gpus 2 --zero_stage 2", 1), ("--gpus 2 --zero_stage 3", 0.5)],
)
def test_unfactored_embeddings_add_their_own_v(small, engine, share):
    flags = f"{small} {engine} --seq_len 8 --optim adamw_factored --optim_args factor_embeddings="
    more, usual = (plan_of(flags + value).largest["optimizer_state"] for value in ("false", "true"))
    assert more - usual == share * 2 * 301 * 128 - 4 * (301 + 128)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "optim",
    [
        *("adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "rmsprop", "adafactor"),
        *("adamw_bnb_8bit", "paged_adamw_32bit", "lion_8bit", "lion_32bit", "rmsprop_bnb_8bit"),
    ],
)
def test_the_trainers_state_is_what_is_allocated(small, tmp_path, optim, dtype):
    if "bit" in optim:
        pytest.importorskip("bitsandbytes")
    plan = plan_of(f"{small} --dtype {dtype} --optim {optim} --seq_len 8 --use_cpu true")
    model = build_model(plan.job)
    arguments = transformers.TrainingArguments(tmp_path, optim=optim, use_cpu=True)
    build, options = transformers.Trainer.get_optimizer_cls_and_kwargs(arguments)
    assert plan.largest["optimizer_state"] == stepped(model, build(model.parameters(), **options))


@pytest.mark.parametrize("nested", [False, True])
def test_a_4_bit_base_is_what_bitsandbytes_allocates(small, nested):
    bnb = pytest.importorskip("bitsandbytes")
    flags = f"{small} --lora_rank 2 --seq_len 8"
    plan = plan_of(flags, f"--quantization_bit 4 --double_quantization {nested}")
    saved = 0
    for name, tensor in build_model(replace(plan.job, lora_rank=0)).named_parameters():
        if name.endswith("proj.weight"):
            codes, state = bnb.functional.quantize_4bit(tensor.data, compress_statistics=nested)
            scales = state.absmax, state.state2.absmax if nested else None
            saved += tensor_bytes(tensor) - tensor_bytes(codes, scales)
    assert plan_of(flags).largest["weights"] - plan.largest["weights"] == saved


def test_llama_2_state_is_the_papers(llama):
    for optim, size in (("adamw_torch", 53.9), ("adamw_mini --optim_args moments=fp32", 27.0)):
        plan = plan_of(llama, "--dtype float32 --optim", optim)
        assert round(plan.largest["optimizer_state"] / 1e9, 1) == size
    assert plan.largest["weights"] == plan.largest["gradients"] == 4 * 6_738_415_616
    assert sum(plan.at_peak.values()) == plan.peak == max(plan.phases.values())


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("gemma3", "--bf16 true --gradient_checkpointing true"),
        ("llama", "--lora_rank 4 --zero_stage 3 --gpus 2 --max_live_parameters 1e5"),
        ("llama", "--dtype bfloat16"),
        ("qwen2", "--dtype bfloat16 --bf16 true --lora_rank 4 --quantization_bit 4"),
        ("mixtral", "--dtype bfloat16 --chunked_loss true"),
        ("gpt2", "--fsdp_version 2 --gpus 2 --attn_implementation eager"),
    ],
)
@pytest.mark.slow
def test_repeated_layers_equal_a_trace_of_them_all(tmp_path, name, flags):
    job = build_job(setup_of("--model", write_model(tmp_path, name), "--seq_len 64", flags))
    before = trace_pass.cache_info().misses
    few = simulate(job, trace_pass(job.pass_spec)).device_timeline
    assert trace_pass.cache_info().misses == before + 1, "it fell back to tracing every layer"
    every = simulate(job, trace_pass(job.pass_spec, every_layer=True)).device_timeline
    assert (few.phases, few.largest) == (every.phases, every.largest)


@pytest.mark.slow
def test_fused_attention_is_linear_and_eager_is_not(small):
    def growth(attention):
        flags = f"{small} --bf16 true --attn_implementation {attention} --seq_len"
        short, long = (plan_of(flags, n).largest["activations"] for n in (4096, 8192))
        return long / short

    assert growth("sdpa") == pytest.approx(2, rel=0.03)
    assert growth("flash") == pytest.approx(2, rel=0.03)
    assert growth("eager") > 3.7


@pytest.mark.slow
def test_a_gpu_keeps_attention_fused_under_dropout(tmp_path):
    flags = f"--model {write_model(tmp_path, 'gpt2')} --seq_len 1024"
    on_gpu, on_cpu = (plan_of(flags, "--use_cpu", cpu).largest["activations"] for cpu in (0, 1))
    scores = 5 * 4 * 1024**2 * 4
    assert on_cpu > on_gpu + 2 * scores
    assert on_gpu < 1.5 * scores


@pytest.mark.slow
def test_logits_follow_their_dtype_and_vanish_when_chunked(llama):
    count = 2048 * 32000
    assert plan_of(llama).largest["logits"] == 3 * 4 * count
    assert plan_of(llama, "--logits_dtype bfloat16").largest["logits"] < 3 * 2 * count * 1.01
    # CUDA's autocast casts up the log-probabilities, and Accelerate the logits.
    narrow = plan_of(llama, "--logits_dtype bfloat16 --bf16 true")
    assert narrow.largest["logits"] == pytest.approx((2 + 2 + 4 + 4) * count, rel=0.01)
    assert plan_of(llama, "--chunked_loss true").largest["logits"] < count


def test_foreach_adamw_takes_a_copy_of_the_weights(llama):
    plan = plan_of(llama, "--optim adamw_torch")
    assert plan.largest["optimizer_temporaries"] == pytest.approx(plan.largest["weights"], rel=1e-3)
    assert plan.peak_phase == "step"


def test_stepping_in_backward_holds_three_bytes_a_parameter(llama):
    flags = "--optim adamw_mini --optim_args moments=fp8,master_bits=16 --step_in_backward true"
    plan = plan_of(llama, flags, "--gradient_checkpointing true --seq_len 256")
    assert 3 < plan.peak / plan.parameters < 3.1
    # The embedding's gradient finds those of the last bucket waiting.
    waiting = plan.largest["gradients"] - 2 * 32000 * 4096
    assert 0 <= waiting < 2 * BUCKET_SHARE * plan.parameters


def test_zero_shards_and_offloads(llama):
    flags = f"{llama} --bf16 true --gpus 8 --zero_stage"
    two, three = plan_of(flags, 2), plan_of(flags, 3)
    count = two.parameters
    assert (two.largest["weights"], three.largest["weights"]) == (2 * count, 2 * count // 8)
    assert two.largest["master_weights"] == three.largest["master_weights"] == 4 * count // 8
    overlapped = plan_of(flags, 2, "--overlap_comm true")
    assert overlapped.largest["buffers"] - two.largest["buffers"] == 2 * 500_000_000
    away = plan_of(flags, 3, "--offload_optimizer cpu --offload_param cpu")
    assert away.largest["weights"] == away.largest["optimizer_state"] == 0
    assert away.host_peak == (2 + 2 + 4 + 4 + 8) * count // 8


@pytest.mark.parametrize(
    ("values", "architecture", "parameters"),
    [
        (
            {"model_type": "qwen", "hidden_size": 4096, "intermediate_size": 22016}
            | {"num_hidden_layers": 32, "num_attention_heads": 32, "vocab_size": 151936},
            "Qwen2ForCausalLM",
            7_721_324_544,
        ),
        (
            {"model_type": "chatglm", "hidden_size": 4096, "ffn_hidden_size": 13696}
            | {"num_layers": 28, "num_attention_heads": 32, "padded_vocab_size": 65024}
            | {"multi_query_attention": True, "multi_query_group_num": 2},
            "GlmForCausalLM",
            6_243_584_000,
        ),
    ],
)
def test_remote_code_gets_an_architecture_of_its_size(tmp_path, values, architecture, parameters):
    config, remote = nearest_config(str(write_model(tmp_path, "remote", **values)))
    model = build_on_meta(config)
    assert (remote, type(model).__name__) == (values["model_type"], architecture)
    assert sum(tensor.numel() for tensor in model.parameters()) == parameters


def test_remote_code_is_never_run_and_its_layer_names_work(tmp_path):
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    values = {**MODELS["llama"], "model_type": "baichuan", "auto_map": auto_map}
    path = write_model(tmp_path, "remote", **values)
    (path / "own.py").write_text("raise SystemExit('remote code ran')")
    plan = plan_of("--model", path, "--lora_rank 2 --lora_target W_pack --seq_len 8")
    assert "'baichuan'" in plan.notes[0]
    assert "LlamaForCausalLM" in plan.notes[0]
    assert plan.trainable_parameters == 5 * 2 * (3 * 128 + 128 + 64 + 64)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--optim galore_adamw", "cannot count the optimizer 'galore_adamw'"),
        ("--quantization_bit 4", "Add --lora_rank"),
        ("--lora_rank 4 --lora_target q_prj", "Did you mean q_proj"),
        ("--step_in_backward true --gpus 2", "cannot honour DDP"),
        ("--step_in_backward true --gradient_accumulation_steps 2", "accumulation_steps 1"),
    ],
)
def test_refusals(small, flags, message):
    with pytest.raises(InputError, match=message):
        plan_of(small, flags)
