"""Fine-tunes of models from the Hugging Face hub, under bfloat16 autocast where it is fast.

Vocabularies are cut to the tokens that the data uses, so that a run takes seconds.
"""

import copy

import corpora
import networks
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from coinstep.lab.task import Task


def _load(name: str):
    from transformers import AutoModel, AutoTokenizer

    body = AutoModel.from_pretrained(name, dtype=torch.float32)
    for module in body.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return body, AutoTokenizer.from_pretrained(name)


def _cut_vocabulary(body, tokens: Tensor) -> Tensor:
    used, renumbered = tokens.unique(return_inverse=True)
    rows = body.get_input_embeddings().weight.detach()[used]
    body.set_input_embeddings(nn.Embedding.from_pretrained(rows, freeze=False))
    return renumbered


def _fresh(body, lora: bool, **options) -> nn.Module:
    body = copy.deepcopy(body)
    if not lora:
        return body
    from peft import LoraConfig, inject_adapter_in_model

    body = inject_adapter_in_model(LoraConfig(r=8, lora_alpha=16, **options), body)
    for module in body.modules():
        # Autocast would narrow these frozen weights again at every step.
        if not isinstance(module, nn.LayerNorm | nn.Embedding):
            for weight in module.parameters(recurse=False):
                if networks.FAST_BFLOAT16 and not weight.requires_grad:
                    weight.data = weight.data.bfloat16()
    return body


class Classifier(nn.Module):
    def __init__(self, body: nn.Module, frozen: float) -> None:
        super().__init__()
        self.body, self.head = networks.Thawing(body, frozen), nn.Linear(body.config.hidden_size, 2)

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16, networks.FAST_BFLOAT16):
            hidden = self.body(tokens, attention_mask=mask).last_hidden_state
        return self.head((hidden.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


class LanguageModel(nn.Module):
    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body = body

    def forward(self, tokens: Tensor) -> Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16, networks.FAST_BFLOAT16):
            hidden = self.body(tokens, use_cache=False).last_hidden_state
        # distilgpt2's logits are near -100, where bfloat16 counts in halves.
        return F.linear(hidden.float(), self.body.get_input_embeddings().weight)


class ResNet18(nn.Module):
    """Maps grey images to 512 features."""

    def __init__(self) -> None:
        from transformers import AutoModel

        super().__init__()
        self.body = AutoModel.from_pretrained("microsoft/resnet-18")

    def forward(self, images: Tensor) -> Tensor:
        return self.body(images.expand(-1, 3, -1, -1)).pooler_output.flatten(1)


def sentiment(lora: bool, steps: int, frozen: float = 0) -> Task:
    body, tokenizer = _load("sentence-transformers/all-MiniLM-L6-v2")
    body.pooler = None
    texts, labels = corpora.reviews()
    coded = tokenizer(texts, padding=True, return_tensors="pt")
    short = coded["attention_mask"].sum(1) <= 16
    tokens = _cut_vocabulary(body, coded["input_ids"][short, :16])
    return Task(
        model=lambda: Classifier(_fresh(body, lora, target_modules=["query", "value"]), frozen),
        **corpora.split(tokens, coded["attention_mask"][short, :16], labels[short], held_out=600),
        loss=F.cross_entropy,
        steps=steps,
        clip=1.0,
        batch_size=16,
    )


def verse(lora: bool, steps: int) -> Task:
    body, tokenizer = _load("distilbert/distilgpt2")
    tokens = torch.tensor(tokenizer(corpora.shakespeare()[:40_000], verbose=False)["input_ids"])
    rows = corpora.windows(_cut_vocabulary(body, tokens), 32)
    options = {"target_modules": ["c_attn"], "fan_in_fan_out": True}
    return Task(
        model=lambda: LanguageModel(_fresh(body, lora, **options)),
        **corpora.split(*rows, held_out=48),
        loss=networks.token_loss,
        steps=steps,
        clip=1.0,
        batch_size=4,
    )
