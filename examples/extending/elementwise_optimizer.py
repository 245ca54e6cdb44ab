"""A new elementwise optimizer: Lion (Chen and others 2023), in one rule."""

from coinstep._base import Optimizer, Spec
from coinstep._base.options import DECAY


def lion(ops, x, *, lr, beta1, beta2, weight_decay):
    blend = ops.lerp(x.grad, x.exp_avg, beta1)
    # The last term is 0 unless the blend is not finite, which must show in the weight.
    sign = ops.where(blend > 0, 1.0, ops.where(blend < 0, -1.0, 0.0)) + 0 * blend
    x.weight = x.weight - lr * (sign + weight_decay * x.weight)
    x.exp_avg = ops.lerp(x.grad, x.exp_avg, beta2)


class Lion(Optimizer):
    _spec = Spec({"beta1": DECAY, "beta2": DECAY}, like_torch=True)

    def __init__(self, params, lr=1e-4, beta1=0.9, beta2=0.99, weight_decay=0, **engine):
        defaults = dict(lr=lr, beta1=beta1, beta2=beta2, weight_decay=weight_decay)
        super().__init__(params, defaults, **engine)

    def _buffers(self, group, param):
        return ("exp_avg",)

    def _update(self, buckets):
        for bucket in buckets:
            options = {name: bucket.group[name] for name in ("beta1", "beta2", "weight_decay")}
            bucket.run(lion, lr=bucket.lr, **options)
