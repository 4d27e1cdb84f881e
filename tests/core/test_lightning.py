import lightning
import pytest
import torch
from torch.testing import assert_close


class Regression(lightning.LightningModule):
    def __init__(self, layer, make_optimizer):
        super().__init__()
        self.layer, self.make_optimizer = layer, make_optimizer

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters())


@pytest.mark.filterwarnings("ignore")
def test_lightning_trains_and_resumes(make_problem, make_optimizer, device, on_manifold, tmp_path):
    problem = make_problem()
    data = torch.utils.data.DataLoader(list(zip(problem.x, problem.y, strict=True)), batch_size=100)

    def fit(seed, epochs, checkpoint=None):
        torch.manual_seed(seed)
        model = Regression(problem.layer(), make_optimizer)
        trainer = lightning.Trainer(
            accelerator=device.type, devices=1, max_epochs=epochs, barebones=True
        )
        trainer.fit(model, data, ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return model.layer

    straight, halfway = fit(0, 8), fit(0, 4)
    resumed = fit(1, 8, tmp_path / "4.ckpt")
    assert problem.loss(straight) < problem.loss(halfway) and on_manifold(resumed)
    assert_close(resumed.state_dict(), straight.state_dict(), atol=0, rtol=0)
