"""Every optimizer in Hugging Face's Trainer, on a tiny language model that learns to count."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from small_job import assert_same_weights
from table import TABLE, Row, over
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import coinstep

STEPS = 24
DATA = [
    dict.fromkeys(["input_ids", "labels"], (start + torch.arange(6)) % 16) for start in range(16)
]


def language_model(lora):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=16,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=1,
        initializer_range=0.2,
    )
    model = LlamaForCausalLM(config)
    adapters = LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear")
    return get_peft_model(model, adapters) if lora else model


def trainer_for(row, given_by, lora, folder, **options):
    model = language_model(lora)
    arguments = TrainingArguments(
        folder,
        max_steps=STEPS,
        warmup_steps=2,
        save_steps=STEPS // 2,
        eval_strategy="steps",
        eval_steps=STEPS // 2,
        per_device_eval_batch_size=len(DATA),
        use_cpu=True,
        disable_tqdm=True,
        **options,
    )
    if given_by == "class":
        optimizer = {"optimizer_cls_and_kwargs": (row.cls, dict(row.options))}
    else:
        optimizer = {"optimizers": (row(model.parameters()), None)}
    return Trainer(model, arguments, train_dataset=DATA, eval_dataset=DATA, **optimizer)


def loss_of(model):
    tokens = torch.stack([example["input_ids"] for example in DATA])
    return model(input_ids=tokens, labels=tokens).loss.item()


@over(TABLE)
@pytest.mark.parametrize("lora", [False, True], ids=["whole", "lora"])
@pytest.mark.parametrize("given_by", ["instance", "class"])
def test_it_learns_and_resumes(row, given_by, lora, tmp_path):
    # By class, the decay arrives in two groups. With LoRA, one of them is empty.
    unbroken = trainer_for(row, given_by, lora, tmp_path / "a", weight_decay=0.01)
    before = loss_of(unbroken.model)
    unbroken.train()
    assert type(unbroken.optimizer.optimizer) is row.cls
    assert loss_of(unbroken.model) < 0.95 * before

    resumed = trainer_for(row, given_by, lora, tmp_path / "b", weight_decay=0.01)
    resumed.train(resume_from_checkpoint=str(tmp_path / "a" / f"checkpoint-{STEPS // 2}"))
    assert_same_weights(resumed.model, unbroken.model)


def test_it_resumes_with_our_scheduler_and_accumulation_in_bfloat16(tmp_path):
    curve = coinstep.CosineDecay(8, floor=0.1, warmup_steps=2, restarts=None)

    def trainer(folder):
        options = {"gradient_accumulation_steps": 2, "bf16": True, "logging_steps": 1}
        made = trainer_for(Row("Auto", coinstep.Auto), "instance", False, folder, **options)
        made.lr_scheduler = coinstep.Scheduler(made.optimizer, curve)
        return made

    unbroken, resumed = trainer(tmp_path / "a"), trainer(tmp_path / "b")
    unbroken.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "a" / f"checkpoint-{STEPS // 2}"))
    assert_same_weights(resumed.model, unbroken.model)
    rates = [log["learning_rate"] for log in resumed.state.log_history if "learning_rate" in log]
    assert rates == pytest.approx(curve(range(STEPS)).tolist())


def test_auto_decays_once_when_it_and_the_trainer_both_could(tmp_path):
    row = Row("Auto", coinstep.Auto, {"total_steps": STEPS})
    (trainer := trainer_for(row, "class", False, tmp_path)).create_optimizer()
    optimizer, paces = trainer.optimizer, []

    def note(*_):
        if optimizer.param_groups[0]["step_size"]:
            paces.append(optimizer.step_sizes()[0] / optimizer.param_groups[0]["step_size"])

    optimizer.register_step_pre_hook(note)
    trainer.train()
    # The trainer's own curve, after its two steps of warm-up.
    assert paces == pytest.approx([(STEPS - step) / (STEPS - 2) for step in range(2, STEPS)])


def test_by_class_the_rate_is_ours_and_the_decay_is_the_trainers(tmp_path):
    row = Row("Auto", coinstep.Auto, {"weight_decay": 0.5})
    trainer = trainer_for(row, "class", False, tmp_path, learning_rate=1e-5, weight_decay=0.1)
    groups = trainer.create_optimizer().param_groups
    assert [(group["lr"], group["weight_decay"]) for group in groups] == [(1, 0.1), (1, 0)]
