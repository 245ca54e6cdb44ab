"""Metrics, held-out curves and best checkpoints."""

from dataclasses import replace

import pytest
import torch
from sklearn.metrics import f1_score, roc_auc_score
from torch import nn
from torchmetrics.classification import BinaryAUROC

from coinstep.lab import LabError, Metric, Task, train


def adam(weights):
    return torch.optim.Adam(weights, lr=0.03)


def classifier(examples, held_out, **options):
    random = torch.Generator().manual_seed(0)
    x = torch.randn(examples + held_out, 20, generator=random)
    y = (x[:, 0] + torch.randn(len(x), generator=random) > 1).long()
    # Sorted by class, so that a mean over the batches would be far off.
    order = examples + y[examples:].argsort()

    def loss(logits, labels):
        return nn.functional.binary_cross_entropy_with_logits(logits.float(), labels.float())

    def model():
        return nn.Sequential(nn.Linear(20, 1), nn.Flatten(0))

    return Task(model, (x[:examples], y[:examples]), loss, (x[order], y[order]), **options)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_metrics_cover_the_whole_held_out_set(autocast):
    metrics = {
        "auc": Metric(lambda logits, y: roc_auc_score(y, logits), higher_is_better=True),
        "f1": Metric(lambda logits, y: f1_score(y, logits > 0), higher_is_better=True),
        "object": BinaryAUROC(),
    }
    task = classifier(400, 300, steps=60, metrics=metrics, autocast=autocast)
    model = task.build()
    run = train(replace(task, model=lambda: model), adam)
    x, y = task.validation
    logits, close = model(x).detach(), {"abs": 0.02 if autocast else 1e-5}
    assert run.metrics["auc"] == pytest.approx(roc_auc_score(y, logits), **close)
    assert run.metrics["object"] == pytest.approx(run.metrics["auc"], **close)
    assert run.metrics["f1"] == pytest.approx(f1_score(y, logits > 0), **close)
    assert run.best["object"][1] >= run.metrics["object"]
    assert metrics["object"].update_count == 0


def test_curves_on_a_sample_lead_to_a_best_checkpoint_that_is_scored_on_all():
    task = classifier(40, 3000, steps=200)
    sampled, whole = train(task, adam), train(replace(task, validations=10), adam)
    assert (sampled.sample, whole.sample) == (96, None)
    assert sampled.validation_steps == whole.validation_steps
    assert sampled.loss == whole.loss
    step, loss = sampled.best["loss"]
    assert step < 200
    assert loss == whole.validation_losses[whole.validation_steps.index(step)]
    assert whole.best["loss"][1] == min(whole.validation_losses) <= loss < 0.8 * sampled.loss


def test_a_metric_gets_a_hugging_face_output_whole():
    from transformers.modeling_outputs import SequenceClassifierOutput

    class Model(nn.Linear):
        def forward(self, x, labels):
            logits = super().forward(x)
            return SequenceClassifierOutput(nn.functional.cross_entropy(logits, labels), logits)

    rows = Metric(lambda output, labels: len(output.logits) + len(labels), higher_is_better=True)
    data = {"x": torch.randn(70, 3), "labels": torch.randint(2, (70,))}
    task = Task(lambda: Model(3, 2), data, validation=data, steps=1, metrics={"rows": rows})
    assert train(task, adam).metrics == {"rows": 140}


def test_outputs_that_cannot_be_joined_are_refused_with_the_way_out():
    batches = [(torch.randn(2, width, 1),) * 2 for width in (3, 4)]
    loader = torch.utils.data.DataLoader(batches, batch_size=None)
    metrics = {"gap": Metric(nn.functional.l1_loss, higher_is_better=False)}
    task = Task(lambda: nn.Linear(1, 1), loader, nn.MSELoss(), loader, steps=1, metrics=metrics)
    with pytest.raises(LabError, match="per_batch=True"):
        train(task, adam)
