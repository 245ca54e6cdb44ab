"""What a step asks of an accelerator: operations, bytes moved and peak memory, beside torch's.

The tensors are on the meta device, which takes an accelerator's path through the torch executor
and holds no numbers. An operation on a list of tensors counts as one, and a view as none.
"""

import sys
import weakref
from functools import partial
from statistics import median
from unittest.mock import patch

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import coinstep
from coinstep._engine.eager import TorchLane

GPT2_BLOCK = [(768, 2304), (768, 768), (768, 3072), (3072, 768), (2304,), (3072,), *[(768,)] * 6]
LLAMA_BLOCK = [*[(4096, 4096), (1024, 4096), (14336, 4096), (4096,)] * 2, (4096, 14336)]
MODELS = {
    "GPT-2 small": ([(50257, 768), (1024, 768), *GPT2_BLOCK * 12, (768,), (768,)], torch.float32),
    "Llama-8B, bfloat16": ([*[(128256, 4096)] * 2, *LLAMA_BLOCK * 32, (4096,)], torch.bfloat16),
    "224 LoRA matrices": ([(8, 4096), (4096, 8)] * 112, torch.float32),
    "3×3 depthwise filters": ([(n, 1, 3, 3) for n in (32, 96, 144, 384, 960)], torch.float32),
}


def torchs(params):
    """torch's default on CUDA. Its own choice goes by the device."""
    return torch.optim.AdamW(params, foreach=True)


OPTIMIZERS = {
    "torch's AdamW": torchs,
    "`AdamW`": coinstep.AdamW,
    "`AdamW(capturable=True)`": partial(coinstep.AdamW, capturable=True),
    "`COCOB`": coinstep.COCOB,
    "`Auto`": coinstep.Auto,
}


def on_device(things):
    return [t for t in tree_leaves(things) if isinstance(t, torch.Tensor) and t.is_meta]


class Meter(TorchDispatchMode):
    """Follows the memory that is allocated under it, and counts what each operation touches."""

    operations = saved_by_fusing = moved = held = peak = 0

    def counting_passes(self):
        """A fused pass is one launch, and one more if it has sums to add up."""
        run = TorchLane.run

        def counted(lane, program, *args):
            before, sums = self.operations, run(lane, program, *args)
            self.saved_by_fusing += self.operations - before - (2 if program.terms else 1)
            return sums

        return patch.object(TorchLane, "run", counted)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        inputs, outputs = on_device((args, kwargs)), on_device(result)
        known = {id(tensor.untyped_storage()) for tensor in inputs}
        for storage in {id(s := t.untyped_storage()): s for t in outputs}.values():
            if id(storage) not in known:
                self.allocate(storage.nbytes())
                weakref.finalize(storage, self.allocate, -storage.nbytes())
        name = operation.__name__
        if (inputs or outputs) and not operation.is_view and not any(map(name.count, NO_WORK)):
            self.operations += 1
            written = outputs or on_device(args[0])
            read = inputs[len(written) :] if "copy_" in name and name[:3] != "_to" else inputs
            self.moved += sum(tensor.nbytes for tensor in (*read, *written))
        return result

    def allocate(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)


STEPS = 9
"""Auto's steps differ, and this many hold the usual share of each kind."""
NO_WORK = "empty", "_unsafe_view"


def measure(build, shapes, dtype):
    params = [nn.Parameter(torch.empty(shape, dtype=dtype, device="meta")) for shape in shapes]
    for param in params:
        param.grad = torch.empty_like(param)
    optimizer, steps = build(params), []
    with Meter() as meter, meter.counting_passes():
        for step in range(2 + (STEPS if build is coinstep.Auto else 3)):
            if step == 2:
                # Far enough into a run that most steps refresh no basis.
                for state in optimizer.state.values():
                    state.get("age", torch.zeros(())).fill_(1000)
                optimizer.__setstate__(optimizer.__getstate__())
            meter.operations = meter.saved_by_fusing = meter.moved = 0
            optimizer.step()
            steps.append((meter.operations, meter.operations - meter.saved_by_fusing, meter.moved))
    state = on_device(list(optimizer.state.values()))
    kept = sum({id(s := t.untyped_storage()): s.nbytes() for t in state}.values())
    operations, fused, moved = map(median, zip(*steps[2:], strict=True))
    size = sum(param.numel() for param in params)
    per_weight = (f"{count / size:.1f}" for count in (moved, kept, meter.peak))
    temporaries = f"{(meter.peak - kept) / 2**30:.2f} GiB"
    return f"{operations:,}", f"{fused:,}", *per_weight, temporaries


def main():
    print(
        "| shapes | optimizer | operations | fused | moved, B | state, B | peak, B | temporaries |"
    )
    print("| --- " * 8 + "|")
    for model, (shapes, dtype) in MODELS.items():
        for name, build in OPTIMIZERS.items():
            if all(word in f"{model} {name}" for word in sys.argv[1:]):
                print(
                    "|", " | ".join((model, name, *measure(build, shapes, dtype))), "|", flush=True
                )


if __name__ == "__main__":
    main()
