"""Hugging Face Trainer: hand it the optimizer's class, and it supplies the groups and the decay."""

import tempfile

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

import coinstep

torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_embd=32, n_layer=1, n_head=2))
counting = [(start + torch.arange(16)) % 32 for start in range(32)]
data = [{"input_ids": tokens, "labels": tokens} for tokens in counting]

with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(folder, max_steps=100, warmup_steps=5, logging_steps=10)
    trainer = Trainer(
        model, arguments, train_dataset=data, optimizer_cls_and_kwargs=(coinstep.Auto, {})
    )
    trainer.train()

losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
