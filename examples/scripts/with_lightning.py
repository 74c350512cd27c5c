"""A LightningModule with batch norm, SGD and a one-cycle schedule. Lightning saves checkpoints."""

import digits
import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def block(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(*block(1, 32), nn.MaxPool2d(2), *block(32, 64), *block(64, 64), nn.MaxPool2d(2)),
            *(*block(64, 128), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)),
        )

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = F.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("accuracy", (self.layers(batch[0]).argmax(1) == batch[1]).float().mean())

    def on_train_epoch_end(self) -> None:
        loss, accuracy = (self.trainer.callback_metrics[name] for name in ("loss", "accuracy"))
        print(f"epoch {self.current_epoch + 1}  loss {loss:.4f}  accuracy {accuracy:.4f}")

    def configure_optimizers(self) -> dict[str, object]:
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)
        steps = int(self.trainer.estimated_stepping_batches)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


args = digits.arguments(epochs=3, batch_size=64)
lightning.seed_everything(args.seed)
train, test = (
    DataLoader(TensorDataset(images[:, None] / 255, labels), args.batch_size, shuffle=split == "train")
    for split in ("train", "test")
    for images, labels in [digits.load(args, split)]
)
trainer = lightning.Trainer(accelerator="cpu", max_epochs=args.epochs, enable_progress_bar=False)
trainer.fit(Classifier(), train, test)
