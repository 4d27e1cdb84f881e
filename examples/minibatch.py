"""Fit the standalone model from a DataLoader, with a penalty on the coefficient matrix.

Run: python examples/minibatch.py
"""

import torch
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, TensorDataset

from torch_lowrank import LowRankBilinearLayer
from torch_lowrank.optim import RiemannianAdamW
from torch_lowrank.penalties import TotalVariation

EPOCHS = 20


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"

    cross = torch.zeros(32, 32)
    cross[13:19, 4:28] = cross[4:28, 13:19] = 1
    X, z = torch.randn(1000, 32, 32), torch.randn(1000, 3)
    y = (X * cross).sum((1, 2)) + z.sum(1) + torch.randn(1000)
    loader = DataLoader(TensorDataset(X, z, y), batch_size=50, shuffle=True)

    layer = LowRankBilinearLayer((32, 32), rank=2, n_covariates=3, device=device)
    penalty = TotalVariation()
    optimizer = RiemannianAdamW(layer.parameters(), lr=0.05, weight_decay=0)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * len(loader))
    for _ in range(EPOCHS):
        for batch in loader:
            matrices, covariates, targets = (tensor.to(device) for tensor in batch)
            loss = mse_loss(layer(matrices, covariates)[:, 0], targets)
            optimizer.zero_grad()
            (loss + 0.05 * penalty(layer.coef())).backward()
            optimizer.step()
            schedule.step()

    error = (layer.coef()[0].cpu() - cross).norm() / cross.norm()
    print(f"relative error of C: {error.item():.3f}")


if __name__ == "__main__":
    main()
