"""Train a small CNN whose head reads the feature map as a channels × positions matrix.

Run: python examples/cnn_head.py
"""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

from torch_lowrank import LowRankBilinearLayer
from torch_lowrank.optim import RiemannianAdamW, clip_grad_norm_


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"

    digits = load_digits()
    images = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32, device=device)
    labels = torch.tensor(digits.target, device=device)
    train, test = map(torch.tensor, train_test_split(range(len(labels)), random_state=0))

    head = LowRankBilinearLayer((32, 16), 10, rank=2)
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1, stride=2),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Flatten(2),  # (B, 32, 4, 4) -> (B, 32, 16)
        head,
    ).to(device)
    optimizer = RiemannianAdamW(model.parameters(), lr=1e-2)  # one optimizer for all of it
    for _ in range(6):
        for batch in train[torch.randperm(len(train))].split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            clip_grad_norm_(model.parameters(), 5.0)
            optimizer.step()

    model[-1] = head.to_dense()
    with torch.no_grad():
        wrong = model.eval()(images[test]).argmax(1) != labels[test]
    print(f"test error: {wrong.float().mean().item():.3f}")


if __name__ == "__main__":
    main()
