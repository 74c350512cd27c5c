import lightning
import pandas as pd
import torch
from torch.utils.data import DataLoader, TensorDataset, random_split


class PointsData(lightning.LightningDataModule):
    def __init__(self, path, batch_size):
        super().__init__()
        self.save_hyperparameters()
        table = torch.tensor(pd.read_parquet(path).to_numpy(), dtype=torch.float32)
        self.splits = random_split(TensorDataset(table[:, :-1], table[:, -1].long()), [0.6, 0.2, 0.2])

    def train_dataloader(self):
        return DataLoader(self.splits[0], self.hparams.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.splits[1], self.hparams.batch_size)

    def test_dataloader(self):
        return DataLoader(self.splits[2], self.hparams.batch_size)
