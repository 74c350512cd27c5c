import lightning
from torch import nn
from torchmetrics.classification import Accuracy


class Classifier(lightning.LightningModule):
    def __init__(self, width, optimizer):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net = nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, 2))
        self.accuracy = Accuracy("multiclass", num_classes=2)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.accuracy(self.net(batch[0]), batch[1])
        self.log("accuracy", self.accuracy)

    def test_step(self, batch):
        self.validation_step(batch)

    def configure_optimizers(self):
        return self.hparams.optimizer(self.parameters())
