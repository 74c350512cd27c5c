"""Lightning's DDP starts its second rank as another program. Both must make the same random split."""

import lightning
import torch
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        return self.layer(batch[:, None]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def draw_order():
    torch.manual_seed(1)
    return torch.rand(16).argsort().tolist()


order = draw_order()
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, barebones=True)
trainer.fit(Model(), DataLoader(torch.ones(8), 2))
torch.distributed.all_gather_object(orders := [None, None], (order, draw_order()))
assert orders == [(order, order)] * 2
