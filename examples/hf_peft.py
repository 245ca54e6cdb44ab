"""LoRA with PEFT: build the optimizer after the adapters are in place. Frozen weights are free."""

import tempfile

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import coinstep

torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=32,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=1,
    num_attention_heads=2,
    initializer_range=0.2,
)
lora = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
model = get_peft_model(LlamaForCausalLM(config), lora)
counting = [(start + torch.arange(16)) % 32 for start in range(32)]
data = [{"input_ids": tokens, "labels": tokens} for tokens in counting]

optimizer = coinstep.Auto(model.parameters())
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(folder, max_steps=40, warmup_steps=2, logging_steps=10)
    trainer = Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None))
    trainer.train()

losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
