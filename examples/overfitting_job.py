"""A job that overfits: `coinstep compare examples/overfitting_job.py`.

A network goes 64 times over 500 digits, of which three in ten have a random label.
"""

import torch
from torch import nn

import coinstep
from coinstep.lab.demos.mnist import load_mnist

(images, labels), held_out = load_mnist()
images, labels = images[:500], labels[:500]
labels = torch.where(torch.rand(500) < 0.3, torch.randint(10, (500,)), labels)


def model():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))


def accuracy(logits, labels):
    return (logits.argmax(1) == labels).float().mean()


task = coinstep.Task(
    model,
    (images, labels),
    nn.functional.cross_entropy,
    validation=held_out,
    steps=640,
    batch_size=50,
    metrics={"accuracy": coinstep.Metric(accuracy, higher_is_better=True)},
    validations=20,
)
