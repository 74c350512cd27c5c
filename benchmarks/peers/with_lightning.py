"""The tuned script's model, data and optimizer under Lightning, with its MLflow logger.

python -m benchmarks.peers.with_lightning DATA.npz
"""

import sys

import lightning
import torch
from lightning.pytorch.loggers import MLFlowLogger
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler, TensorDataset

from benchmarks.peers.tuned import load, network, optimizer


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = network("cnn")

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = cross_entropy(self.model(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("test_accuracy", (self.model(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return optimizer(self.model)


def batches(path: str, split: str, size: int) -> DataLoader:
    """Whole batches by one indexing operation, not an image at a time."""
    data = TensorDataset(*load(path, split))
    order = RandomSampler(data) if split == "train" else SequentialSampler(data)
    return DataLoader(data, batch_size=None, sampler=BatchSampler(order, size, drop_last=False))


if __name__ == "__main__":
    lightning.seed_everything(0)
    trainer = lightning.Trainer(
        max_epochs=1,
        accelerator="cpu",
        logger=MLFlowLogger(tracking_uri="sqlite:///mlflow.db"),
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
    )
    trainer.fit(Classifier(), batches(sys.argv[1], "train", 64), batches(sys.argv[1], "test", 250))
