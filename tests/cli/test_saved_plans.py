"""`minimoment diff` on plans that `plan --json` saved."""

import json

import pytest

from tests.tools.plan.cases import write_model

pytestmark = pytest.mark.slow
A = "--seq_len 64"
B = "--seq_len 64 --optim adamw_mini --gradient_checkpointing"


@pytest.fixture
def save(run, folder, no_other_optimizers):
    def saved(name, flags, edit=lambda plan: None, encoding="utf-8"):
        plan = run("plan", "--model", write_model(folder, "llama"), *flags.split(), "--json")
        edit(plan)
        (folder / name).write_text(json.dumps(plan, indent=2), encoding)
        return name

    return saved


def causes(report):
    return [(list(cause["settings"]), cause["effects"]) for cause in report["causes"]]


def test_a_saved_plan_compares_as_its_set_up_does(run, save, folder):
    model = "--model", write_model(folder, "llama")
    live = run("diff", A, B, *model, "--json")
    a, b = save("a.json", A), save("b.json", B, encoding="utf-16")  # As PowerShell's > does.
    assert causes(run("diff", a, b, "--json")) == causes(live)
    mixed = run("diff", a, B, *model, "--json")
    assert causes(mixed) == causes(live)
    assert "do not apply" in mixed["a"]["notes"][-1]
    assert max(map(len, run("diff", a, b).split("\n"))) <= 80
    assert "cannot change a saved plan" in run("diff", a, b, "--bf16")[1]
    assert "is a saved plan" in run("doctor", a)[1]


def test_equal_plans_are_only_as_equal_as_they_were_understood(run, save, folder):
    unknown = "python t.py --seq_len 64 --per_device_train_batch_size 1 --teacher big"
    text = run("diff", save("a.json", A), unknown, "--model", write_model(folder, "llama"))
    assert "in what was understood" in text.split("\n")[0]
    assert "--teacher" in text.split("\n\n")[-1]
    assert "understood" not in run("diff", "a.json", "a.json")


def test_figures_from_another_release_are_kept_and_not_blamed_on_a_setting(run, save):
    def older(plan):
        plan["per_device"]["weights"] += 10**6
        for key in ("needed", "room", "not_understood"):
            del plan[key]
        del plan["settings"]["objective"]

    report = run("diff", save("old.json", A, older), save("a.json", A), "--json")
    assert causes(report) == [([], {"weights": -(10**6)})]
    assert "unexplained" in run("diff", "old.json", "a.json")


def test_without_its_model_the_figures_and_settings_are_still_compared(run, save):
    gone = save("gone.json", B, lambda plan: plan["settings"].update(model="./elsewhere"))
    text = " ".join(run("diff", save("a.json", A), gone).split())
    for part in ("B: adamw_mini [gone.json]", "no cause can be told", "unexplained"):
        assert part in text
    assert "change nothing" not in text


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda plan: plan["per_device"].update(peak="1 GiB"), "per_device.peak cannot be"),
        (lambda plan: plan["settings"].update(batch_size=10**9), "batch_size cannot be"),
        (lambda plan: plan["settings"].update(gpus=0), "gpus cannot be"),
        (lambda plan: plan["settings"].update(zero_stage=7), "zero_stage cannot be"),
        (lambda plan: plan["settings"].update(engine="horovod"), "engine cannot be"),
        (lambda plan: plan.pop("phases"), "phases.load is missing"),
        (lambda plan: plan.update(assumed=[1]), "damaged notes"),
    ],
)
def test_a_damaged_plan_is_refused_by_its_key(run, save, edit, message):
    status, error = run("diff", save("bad.json", A, edit), "bad.json")
    assert status == 2
    assert message in error


def test_what_a_card_changes_is_put_down_to_the_card(run, save):
    muon = "--seq_len 64 --optim muon_factored --gpu_memory 16"
    old = save("a.json", f"{muon} --gpu V100-32GB")
    new = save("b.json", f"{muon} --gpu A100-80GB --expandable_segments")
    (card, of_card), (allocator, of_allocator) = causes(run("diff", old, new, "--json"))
    assert (card, allocator) == (["gpu"], ["expandable_segments"])
    assert of_card["optimizer_temporaries"] < 0  # Newton-Schulz in bf16
    assert set(of_allocator) <= {"needed"}
