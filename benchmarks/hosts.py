"""Each host with its default optimizer, and with nothing changed but the optimizer.

`python benchmarks/hosts.py` prints the table of docs/trainers.md. A job takes the optimizer's
class, or None for the host's default, and returns a held-out cost. Given a folder, it stops half
way, and resumes from the host's own checkpoint. The two pretrained jobs download MiniLM.
"""

import copy
import importlib
import importlib.util
import inspect
import sys
import tempfile
from functools import cache
from pathlib import Path
from statistics import mean
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import nn
from torch.nn import functional as F

import coinstep
from coinstep.lab.demos import mnist

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MODULES = ("os", "decimal", "logging", "statistics", "argparse", "pathlib", "ipaddress")


@cache
def digits():
    """Images and labels to train on, and then to test on."""
    (x, y), (test_x, test_y) = mnist.load_mnist()
    return x.view(-1, 1, 28, 28), y, test_x.view(-1, 1, 28, 28), test_y


def convnet(seed):
    torch.manual_seed(seed)
    layers = nn.Conv2d(1, 8, 5, 2), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(400, 10))


def held_out_loss(model):
    return F.cross_entropy(model.eval()(digits()[2]), digits()[3]).item()


def batches(size=50):
    return list(zip(*(part.split(size) for part in digits()[:2]), strict=True))


@cache
def manual():
    """The first lines of the standard library's docstrings, with their names and modules."""
    rows = {}
    for label, name in enumerate(MODULES):
        module = importlib.import_module(name)
        for owner in module, *(value for _, value in inspect.getmembers(module, inspect.isclass)):
            for key, value in vars(owner).items():
                if callable(value) and key[0] != "_" and (text := inspect.getdoc(value)):
                    rows.setdefault(text.splitlines()[0], (key.replace("_", " "), label))
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    listed = [(text, *rest) for text, rest in rows.items()]
    return [listed[i] for i in order[150:]], [listed[i] for i in order[:150]]


def train_in_halves(make_trainer, folder, steps):
    """For the trainers that are built on Hugging Face's."""
    with tempfile.TemporaryDirectory() as scratch:
        options = {"max_steps": steps, "per_device_train_batch_size": 16, "use_cpu": True}
        options |= {"output_dir": scratch, "save_steps": steps // 2, "disable_tqdm": True}
        (trainer := make_trainer(**options, save_strategy="steps" if folder else "no")).train()
        if folder:
            trainer = make_trainer(**options, save_strategy="no")
            trainer.train(resume_from_checkpoint=f"{scratch}/checkpoint-{steps // 2}")
        return trainer.evaluate()["eval_loss"]


def trainer(cls, seed, folder=None, steps=40, layers=6):
    """MiniLM tells which module a docstring is from."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    train, test = (
        [{**tokenizer(text, truncation=True, max_length=16), "label": n} for text, _, n in rows]
        for rows in manual()
    )

    def make(**options):
        torch.manual_seed(seed)
        return transformers.Trainer(
            transformers.AutoModelForSequenceClassification.from_pretrained(
                MINILM, num_labels=7, num_hidden_layers=layers
            ),
            transformers.TrainingArguments(seed=seed, **options),
            train_dataset=train,
            eval_dataset=test,
            processing_class=tokenizer,
            optimizer_cls_and_kwargs=cls and (cls, {}),
        )

    return train_in_halves(make, folder, steps)


def sentence_transformers(cls, seed, folder=None, steps=40, layers=6):
    """MiniLM matches functions' names to their docstrings."""
    import sentence_transformers as host
    from datasets import Dataset
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    train, test = (
        Dataset.from_list([{"name": name, "text": text} for text, name, _ in rows])
        for rows in manual()
    )

    def make(**options):
        model = host.SentenceTransformer(
            MINILM, device="cpu", config_kwargs={"num_hidden_layers": layers}
        )
        model.max_seq_length = 16
        return host.SentenceTransformerTrainer(
            model,
            host.SentenceTransformerTrainingArguments(
                seed=seed, per_device_eval_batch_size=150, **options
            ),
            train_dataset=train,
            eval_dataset=test,
            loss=MultipleNegativesRankingLoss(model),
            optimizer_cls_and_kwargs=cls and (cls, {}),
        )

    return train_in_halves(make, folder, steps)


def lightning(cls, seed, folder=None):
    """A convnet on digits. Lightning has no default, and its tutorials use Adam at 1e-3."""
    import lightning as host

    class Module(host.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = convnet(seed)

        def training_step(self, batch):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return (cls or torch.optim.Adam)(self.parameters(), lr=1e-3)

    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_checkpointing"), False)
    loader, saved = torch.utils.data.DataLoader(batches(), batch_size=None), None
    for epochs in (1, 2) if folder else (2,):
        fitter = host.Trainer(accelerator="cpu", max_epochs=epochs, **quiet)
        fitter.fit(module := Module(), loader, ckpt_path=saved)
        if folder:
            fitter.save_checkpoint(saved := folder / "half.ckpt")
    return held_out_loss(module.net)


def skorch(cls, seed, folder=None):
    """The same convnet, under NeuralNetClassifier's defaults."""
    from skorch import NeuralNetClassifier

    def make():
        chosen = {"optimizer": cls} if cls else {}
        options = {"criterion": nn.CrossEntropyLoss, "verbose": 0, **chosen}
        return NeuralNetClassifier(convnet(seed), **options).initialize()

    net = make().partial_fit(*digits()[:2], epochs=2)
    if folder:
        files = {f"f_{part}": folder / f"{part}.pt" for part in ("params", "optimizer")}
        net.save_params(**files)
        (net := make()).load_params(**files)
    return held_out_loss(net.partial_fit(*digits()[:2], epochs=2).module_)


@cache
def timm_modules():
    """timm's optimizers and schedulers alone: the rest needs torchvision."""
    package = importlib.util.module_from_spec(importlib.util.find_spec("timm"))
    bare = {"timm": package, "timm.models": SimpleNamespace(group_parameters=None)}
    with patch.dict(sys.modules, bare):
        names = "timm.optim", "timm.optim._optim_factory", "timm.scheduler"
        optim, factory, scheduler = map(importlib.import_module, names)
    factory.default_registry.register(optim.OptimInfo("auto", coinstep.Auto))
    return optim, scheduler


def timm(cls, seed, folder=None):
    """The same convnet, with the factory and the cosine of timm's training script."""
    optim, schedulers = timm_modules()

    def make():
        model, name = convnet(seed), cls.__name__ if cls else "sgd"
        optimizer = optim.create_optimizer_v2(model, name, lr=0.1 * 50 / 256, weight_decay=2e-5)
        options = {"num_epochs": 10, "warmup_epochs": 1, "warmup_lr": 1e-5}
        return model, optimizer, schedulers.create_scheduler_v2(optimizer, **options)[0]

    parts = make()
    for epoch in range(10):
        if folder and epoch == 5:
            parts = resumed(parts, make(), folder)
        model, optimizer, scheduler = parts
        scheduler.step(epoch)
        for x, y in batches()[epoch % 5 :: 5]:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    return held_out_loss(model)


def resumed(old, new, folder):
    torch.save([part.state_dict() for part in old], folder / "half.pt")
    for part, saved in zip(new, torch.load(folder / "half.pt", weights_only=True), strict=True):
        part.load_state_dict(saved)
    return new


def stable_baselines3(cls, seed, folder=None):
    """PPO on CartPole. The cost is falls in 1,000 frames, over the last 100 episodes."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    world = make_vec_env("CartPole-v1", 8, seed)
    chosen = {"optimizer_class": cls} if cls else {}
    agent = PPO("MlpPolicy", world, n_steps=128, seed=seed, device="cpu", policy_kwargs=chosen)
    agent.learn(4096)
    if folder:
        agent.save(folder / "half.zip")
        agent = PPO.load(folder / "half.zip", world, device="cpu")
    agent.learn(4096, reset_num_timesteps=False)
    return 1000 / mean(episode["l"] for episode in agent.ep_info_buffer)


def denoising_loss(unet, images, step):
    from diffusers import DDPMScheduler

    random = torch.Generator().manual_seed(step)
    noise = torch.randn(images.shape, generator=random)
    times = torch.randint(1000, images.shape[:1], generator=random)
    noisy = DDPMScheduler().add_noise(2 * images - 1, noise, times)
    return F.mse_loss(unet(noisy, times).sample, noise)


@cache
def digit_unet():
    """A small diffusion model of digits at 8×8."""
    from diffusers import UNet2DModel

    torch.manual_seed(0)
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"]}
    unet = UNet2DModel(8, 1, 1, block_out_channels=[32], layers_per_block=1, **blocks)
    optimizer = torch.optim.AdamW(unet.parameters(), 2e-3)
    for step, (x, _) in enumerate(batches(16)[:100]):
        optimizer.zero_grad()
        denoising_loss(unet, F.adaptive_avg_pool2d(x, 8), step).backward()
        optimizer.step()
    return unet


def diffusers(cls, seed, folder=None):
    """LoRA teaches that model negatives, with the arguments of diffusers' example scripts."""
    from diffusers.optimization import get_scheduler
    from peft import LoraConfig, inject_adapter_in_model

    def make():
        unet = copy.deepcopy(digit_unet())
        torch.manual_seed(seed)
        targets = ["to_k", "to_q", "to_v", "to_out.0"]
        adapter = LoraConfig(
            r=4, lora_alpha=4, init_lora_weights="gaussian", target_modules=targets
        )
        unet = inject_adapter_in_model(adapter, unet)
        layers = [weight for weight in unet.parameters() if weight.requires_grad]
        options = {"lr": 1e-4, "betas": (0.9, 0.999), "weight_decay": 1e-2, "eps": 1e-8}
        optimizer = (cls or torch.optim.AdamW)(layers, **options)
        return unet, optimizer, get_scheduler("constant", optimizer)

    parts = make()
    for step, (x, _) in enumerate(batches(16)[:60]):
        if folder and step == 30:
            parts = resumed(parts, make(), folder)
        unet, optimizer, scheduler = parts
        optimizer.zero_grad()
        denoising_loss(unet, 1 - F.adaptive_avg_pool2d(x, 8), step).backward()
        nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
    return denoising_loss(unet, 1 - F.adaptive_avg_pool2d(digits()[2][:200], 8), -1).item()


JOBS = [trainer, sentence_transformers, lightning, skorch, timm, stable_baselines3, diffusers]


def main():
    lines = ["| host | default | `Auto` | `Auto`, resumed |", "| --- | --- | --- | --- |"]
    for job in [job for job in JOBS if job.__name__ in (sys.argv[1:] or [job.__name__])]:
        with tempfile.TemporaryDirectory() as folder:
            ways = (None, None), (coinstep.Auto, None), (coinstep.Auto, Path(folder))
            costs = [mean(job(cls, seed, place) for seed in range(2)) for cls, place in ways]
        lines.append(f"| {job.__name__} | " + " | ".join(f"{cost:.3g}" for cost in costs) + " |")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
