"""Auto's state, and the operations of its step, on the shapes of real models.

The tensors are on the meta device, which takes an accelerator's path and holds no numbers.
"""

from statistics import median

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import coinstep

BLOCK = [(768, 2304), (768, 768), (768, 3072), (3072, 768), (2304,), (3072,), *[(768,)] * 6]
MODELS = {
    "GPT-2 small": [(50257, 768), (1024, 768), *BLOCK * 12, (768,), (768,)],
    "224 LoRA matrices of rank 8, width 4,096": [(8, 4096), (4096, 8)] * 112,
    "LoRA of rank 32, width 768": [(32, 768), (768, 32)] * 24,
    "3×3 depthwise filters": [(channels, 1, 3, 3) for channels in (32, 96, 144, 384, 960)],
}


class Counting(TorchDispatchMode):
    operations = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.operations += not function.is_view
        return function(*args, **(kwargs or {}))


def main() -> None:
    print("| shapes | state, bytes a weight | operations in a median step |\n| --- | --- | --- |")
    for name, shapes in MODELS.items():
        weights = [nn.Parameter(torch.empty(shape, device="meta")) for shape in shapes]
        for weight in weights:
            weight.grad = torch.empty_like(weight)
        optimizer, counts = coinstep.Auto(weights), []
        optimizer.step()
        for state in optimizer.state.values():
            # Far enough into a run that most steps refresh no basis.
            state["age"].fill_(1000)
        for _ in range(4):
            with Counting() as counting:
                optimizer.step()
            counts.append(counting.operations)
        held = sum(value.nbytes for state in optimizer.state.values() for value in state.values())
        size = held / sum(weight.numel() for weight in weights)
        print(f"| {name} | {size:.1f} | {median(counts[1:]):,} |")


if __name__ == "__main__":
    main()
