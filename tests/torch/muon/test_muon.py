"""What is Muon's own. The contract suite has the rest."""

import copy

import pytest
import torch
import transformers
from torch import nn

import minimoment as mm
from minimoment.step.recipes import parse_recipe
from minimoment.tools.hf.models import build_on_meta
from minimoment.tools.profiling.memory import PeakMeter, tensor_bytes
from tests.models import tiny_causal_lm, tiny_llama
from tests.oracle import MuonOracle
from tests.zoo import Zoo, as_matrix, distance, set_gradients, snapshot, train, weights

OPTIONS = {"lr": 3e-3, "weight_decay": 0.1}


def torchs(model, named=False):
    """`torch.optim.Muon` and AdamW, sorted by hand as their users do."""
    hidden = {n: p for n, p in model.named_parameters() if p.ndim == 2 and "layers" in n}
    rest = {n: p for n, p in model.named_parameters() if n not in hidden}
    hidden, rest = (each.items() if named else each.values() for each in (hidden, rest))
    muon = torch.optim.Muon(hidden, adjust_lr_fn="match_rms_adamw", **OPTIONS)
    return muon, torch.optim.AdamW(rest, **OPTIONS)


def train_both(model, optimizers, steps, start=0):
    for step in range(start, start + steps):
        set_gradients(model.parameters(), step)
        for optimizer in optimizers:
            optimizer.step()


def matrices(optimizer):
    return {row.name: row.matrices for row in optimizer.describe()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_hidden_matrices_follow_torchs_within_its_own_rounding(dtype, monkeypatch):
    monkeypatch.setattr("minimoment.torch.muon.newton_schulz.working_dtype", lambda _: dtype)
    start, ours, theirs = (tiny_llama() for _ in range(3))
    optimizer, (muon, _) = mm.Muon(ours, moments="fp32", **OPTIONS), torchs(theirs)
    hidden = [name for name, count in matrices(optimizer).items() if count]
    exact = {n: MuonOracle(as_matrix(start.get_parameter(n)), **OPTIONS) for n in hidden}
    for step in range(10):
        train(ours, optimizer, 1, step), train(theirs, muon, 1, step)
        for name, oracle in exact.items():
            oracle.step(as_matrix(ours.get_parameter(name).grad))
    assert len(hidden) == len(muon.state) == 14
    for name, oracle in exact.items():
        before, found, torch_found = (m.get_parameter(name).detach() for m in (start, ours, theirs))
        rounding = distance(torch_found, torch.from_numpy(oracle.w), before)
        assert distance(found, torch.from_numpy(oracle.w), before) < 1.2 * rounding < 0.02
        assert distance(found, torch_found, before) < 1.6 * rounding


def test_the_rest_is_adam_factored_bit_for_bit():
    ours, plain = Zoo(torch.bfloat16), Zoo(torch.bfloat16)
    optimizer = mm.Muon(ours, moments="fp8")
    train(ours, optimizer, 3), train(plain, mm.AdamFactored(plain, moments="fp8"), 3)
    for name, count in matrices(optimizer).items():
        assert torch.equal(ours.get_parameter(name), plain.get_parameter(name)) == (not count)


@pytest.mark.usefixtures("exact_muon")
@pytest.mark.parametrize(
    ("family", "name", "parts"),
    [
        ("phi3", "qkv_proj.weight", lambda w: w.split([64, 32, 32])),
        ("phi3", "gate_up_proj.weight", lambda w: w.chunk(2)),
        ("gpt2", "c_attn.weight", lambda w: w.chunk(3, 1)),
        ("gpt_neox", "query_key_value.weight", lambda w: w.view(4, 3, 16, 64).unbind(1)),
        ("mixtral", "gate_up_proj", lambda w: [part for x in w for part in x.chunk(2)]),
        ("mixtral", "experts.down_proj", list),
        ("gpt_oss", "gate_up_proj", lambda w: [x[:, at::2] for x in w for at in (0, 1)]),
    ],
)
def test_each_expert_and_each_fused_part_is_a_matrix_of_its_own(family, name, parts, backend):
    sizes = {"num_local_experts": 2, "num_experts_per_tok": 1, "head_dim": 16}
    model = tiny_causal_lm(family, num_hidden_layers=1, **sizes)
    ((name, weight),) = [pair for pair in model.named_parameters() if pair[0].endswith(name)]
    optimizer = mm.Muon([weight], model=model, moments="fp32", backend=backend, **OPTIONS)

    def cut(tensor):
        return [as_matrix(part.flatten(0, -2)) for part in parts(tensor.detach())]

    expected = [MuonOracle(part, **OPTIONS) for part in cut(weight)]
    for step in range(2):
        set_gradients([weight], step)
        optimizer.step()
        for oracle, gradient in zip(expected, cut(weight.grad), strict=True):
            oracle.step(gradient)
    assert matrices(optimizer) == {name: len(expected)}
    assert optimizer.state[weight]["step"] == 2
    for oracle, found in zip(expected, cut(weight), strict=True):
        assert abs(found - oracle.w).max() < 1e-6


def test_heads_tables_and_depthwise_convolutions_are_not_hidden():
    model = transformers.LlamaForSequenceClassification(tiny_llama(num_hidden_layers=1).config)
    model.mixer, model.stem = nn.Conv1d(8, 8, 3, groups=8), nn.Conv2d(3, 8, 3)
    model.gate = nn.Linear(8, 1)
    found = [name for name, count in matrices(mm.Muon(model)).items() if count]
    assert [name for name in found if not name.endswith("_proj.weight")] == ["stem.weight"]
    assert len(found) == 8


def test_each_lora_factor_is_a_matrix_and_a_zero_gradient_moves_nothing():
    import peft

    config = peft.LoraConfig(r=4, target_modules=["q_proj", "lm_head"])
    model = peft.get_peft_model(tiny_llama(num_hidden_layers=1), config)
    optimizer = mm.Muon(model, weight_decay=0)
    assert list(matrices(optimizer).values()) == [1, 1, 1, 1]
    before = {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}
    model(tokens := torch.arange(8)[None], labels=tokens).loss.backward()
    optimizer.step()
    for name, old in before.items():
        assert torch.equal(model.get_parameter(name), old) == ("lora_A" in name)


def test_blocks_overrides_the_rule_and_the_table_shows_it():
    blocks = {"embed.*": "muon", "attention.out_proj.*": "factored"}
    optimizer = mm.Muon(Zoo(), blocks=blocks)
    assert list(matrices(optimizer).values()) == [0, 1, 3, 0, 0, 0, 1, 1]
    heading, *lines = repr(optimizer.describe()).splitlines()
    assert "update" in heading
    assert [line for line in lines if "Muon x 3" in line and "in_proj" in line]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"blocks": {"norm.*": "muon"}}, "norm.weight, which is no matrix"),
        ({"blocks": {"conv.*": "neuron"}}, "muon.*factored"),
        ({"blocks": {"typo": "muon"}}, "matches no parameter"),
        ({"muon_beta": 1}, "muon_beta must be"),
        ({"momentum": 0.95}, "Write muon_beta=0.95"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        mm.Muon(Zoo(), **options)


def test_muon_beta_is_an_option_of_each_group_and_of_muon_alone():
    model = Zoo()
    optimizer = mm.Muon(model.conv.parameters(), model=model, muon_beta=0.5)
    optimizer.add_param_group({"params": model.up.parameters()})
    assert [group["muon_beta"] for group in optimizer.param_groups] == [0.5, 0.5]
    optimizer.param_groups[1]["muon_beta"], before = -1, weights(model)
    with pytest.raises(ValueError, match="muon_beta must be"):
        train(model, optimizer, 1)
    assert torch.equal(weights(model), before)
    with pytest.raises(ValueError, match="muon_beta is for muon_factored"):
        parse_recipe("adamw_factored", "muon_beta=0.9")


def test_bare_parameters_get_a_warning():
    with pytest.warns(UserWarning, match="cannot find embeddings"):
        mm.Muon(Zoo().parameters())


def test_fp8_state_is_at_most_1_01_bytes_a_parameter():
    """On Qwen2-0.5B's shapes. The factored v weighs less in every wider model."""
    sizes = {"hidden_size": 896, "intermediate_size": 4864, "vocab_size": 151936}
    sizes |= {"num_hidden_layers": 24, "num_attention_heads": 14, "num_key_value_heads": 2}
    model = build_on_meta(transformers.Qwen2Config(tie_word_embeddings=True, **sizes))
    state = mm.Muon(model, moments="fp8").describe().state_bytes
    assert state / model.num_parameters() <= 1.01


@pytest.mark.parametrize("stacked", [False, True])
def test_temporaries_are_a_few_matrices_whatever_the_models_size(stacked, monkeypatch):
    monkeypatch.setattr("minimoment.torch.muon.schedule.CPU_BATCH", 1)
    added = []
    for count in (2, 2, 12):  # the first compiles
        shapes = [(count, 96, 256)] if stacked else [(96, 256)] * count
        model = nn.ParameterList(torch.zeros(shape) for shape in shapes)
        optimizer = mm.Muon(model)
        set_gradients(model, 0)
        with PeakMeter("cpu") as meter:
            optimizer.step()
        added.append((meter.added_bytes - tensor_bytes(optimizer)) / (4 * 96 * 256))
    assert added[1] < 6
    assert added[2] < added[1] + 0.5


@pytest.mark.usefixtures("exact_muon")
@pytest.mark.parametrize("named", [False, True])
def test_it_goes_on_from_torchs_muon_and_adamw(named):
    model = tiny_llama()
    train_both(model, pair := torchs(model, named), 5)
    twin, start = copy.deepcopy(model), weights(model)
    optimizer = mm.Muon(twin, moments="fp32", **OPTIONS)
    optimizer.load_state_dict([each.state_dict() for each in pair])
    head = optimizer.state[twin.lm_head.weight]
    assert torch.equal(head["exp_avg"], pair[1].state[model.lm_head.weight]["exp_avg"])
    assert head["step"] == 5
    before = copy.deepcopy(model)
    train_both(model, pair, 3, 5), train(twin, optimizer, 3, 5)
    for name in (name for name, count in matrices(optimizer).items() if count):
        found = (each.get_parameter(name).detach() for each in (twin, model, before))
        assert distance(*found) < 0.03
    assert not torch.equal(weights(twin), start)


def test_torchs_muon_alone_loads_with_a_warning_and_a_wrong_one_changes_nothing():
    model = tiny_llama()
    train_both(model, pair := torchs(model), 1)
    optimizer = mm.Muon(model, moments="fp8")
    with pytest.warns(UserWarning, match="no moments for model.embed_tokens.weight"):
        optimizer.load_state_dict(pair[0].state_dict())
    assert len(optimizer.state) == 14
    other = mm.Muon(deeper := tiny_llama(num_hidden_layers=3))
    train(deeper, other, 1)
    before = snapshot(deeper, other)
    with pytest.raises(ValueError, match="cannot be matched"):
        other.load_state_dict(pair[0].state_dict())
    assert snapshot(deeper, other) == before


@pytest.mark.parametrize(
    ("first", "then"), [(mm.AdamFactored, mm.Muon), (mm.Muon, mm.AdamFactored)]
)
def test_it_trades_checkpoints_with_adam_factored(first, then):
    model = tiny_llama()
    train_both(model, [saving := first(model)], 2)
    (loading := then(model)).load_state_dict(saving.state_dict())
    torch.testing.assert_close(*(each.state_dict()["state"] for each in (loading, saving)))
    train_both(model, [loading], 1, start=2)
    assert {int(state["step"]) for state in loading.state.values()} == {3}
