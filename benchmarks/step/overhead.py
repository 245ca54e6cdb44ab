"""The share that Auto's step adds to training GPT-2 small on 131,072 tokens a step, on a GPU."""

import argparse
import statistics

import torch
from timing import seconds
from torch import nn

import coinstep


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--pieces", type=int, default=8, help="batches accumulated in a step")
    parser.add_argument("--batch", type=int, nargs=2, default=[16, 1024], help="rows and tokens")
    parser.add_argument("--steps", type=int, default=48)
    args = parser.parse_args()
    with torch.device(args.device):
        table = nn.Embedding(50257, 768)
        nn.init.normal_(table.weight, std=0.02)
        layer = nn.TransformerEncoderLayer(
            768, 12, 3072, 0.0, "gelu", batch_first=True, norm_first=True
        )
        body = nn.TransformerEncoder(layer, 12, nn.LayerNorm(768), enable_nested_tensor=False)
        tokens = torch.randint(50257, args.batch)
        mask = nn.Transformer.generate_square_subsequent_mask(args.batch[1], device=args.device)
    optimizer = coinstep.Auto([table.weight, *body.parameters()], executor="triton")

    def backward() -> None:
        optimizer.zero_grad()
        for _ in range(args.pieces):
            with torch.autocast(args.device, torch.bfloat16):
                logits = body(table(tokens), mask, is_causal=True) @ table.weight.T
                loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens.roll(-1).flatten())
            loss.backward()

    times = [
        [seconds(work, args.device) for work in (backward, optimizer.step)]
        for _ in range(args.steps)
    ]
    # Means, since some steps do more than others. The first third compiles and warms up.
    passes, step = map(statistics.mean, zip(*times[args.steps // 3 :], strict=True))
    print(f"passes {passes * 1e3:.0f} ms, Auto {step * 1e3:.1f} ms: it adds {step / passes:.1%}")


if __name__ == "__main__":
    main()
