"""The memory of a TDT's joint network and loss, forward and backward, beside stock's.

Usage: python -m benchmarks.transducer_loss

Both have the vocabulary of Parakeet TDT v3, and 4 clips of 10 s with 50 tokens each.
"""

import torch
from transformers.loss.loss_tdt import tdt_loss

from optimum_gaudi.ops.transducer import transducer_loss

from .pretraining_loss import peak_megabytes

ROWS, FRAMES, TOKENS, WIDTH, BLANK, DURATIONS = 4, 125, 50, 640, 8192, [0, 1, 2, 3, 4]


def main() -> None:
    head, labels = torch.nn.Linear(WIDTH, BLANK + 1 + len(DURATIONS)), torch.randint(BLANK, (ROWS, TOKENS))
    encoded, predicted = (torch.randn(ROWS, count, WIDTH, requires_grad=True) for count in (FRAMES, TOKENS + 1))
    lengths, losses = (torch.full((ROWS,), FRAMES), torch.full((ROWS,), TOKENS)), []

    def joint(frames: torch.Tensor, predictions: torch.Tensor) -> torch.Tensor:
        return head((frames + predictions).relu())

    def stock() -> None:
        logits = joint(encoded[:, :, None], predicted[:, None]).split([BLANK + 1, len(DURATIONS)], -1)
        losses.append(tdt_loss(*logits, labels, *lengths, BLANK, DURATIONS))
        losses[-1].backward()

    def ours() -> None:
        losses.append(transducer_loss(joint, encoded, predicted, labels, *lengths, blank=BLANK, durations=DURATIONS))
        losses[-1].backward()

    for step in (ours, stock):
        print(f"{step.__name__}: {peak_megabytes(step):.0f} MB, loss {losses[-1].item():.5f}")


if __name__ == "__main__":
    main()
