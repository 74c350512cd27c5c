"""Classify a folder with torch: batched, channels-last, with no torchvision to import and no DataLoader.

python -m benchmarks.peers.predicting MODEL.pt FOLDER
"""

import csv
import os
import sys

import numpy as np
import torch
from PIL import Image

from mnistlab.models.cnn import CNN

saved = torch.load(sys.argv[1])
model = CNN(1, 10, (28, 28)).eval().to(memory_format=torch.channels_last)
model.load_state_dict(saved["weights"])
paths = sorted(entry.path for entry in os.scandir(sys.argv[2]))
writer = csv.writer(sys.stdout)
writer.writerow(["path", "class_1", "class_2", "class_3", "probability_1", "probability_2", "probability_3"])
with torch.inference_mode():
    for first in range(0, len(paths), 256):
        some = paths[first : first + 256]
        pixels = torch.from_numpy(np.stack([np.asarray(Image.open(path)) for path in some]))
        top = model((pixels[:, None] / 255 - saved["mean"]) / saved["std"]).softmax(1).topk(3)
        for path, classes, shares in zip(some, top.indices.tolist(), top.values.tolist(), strict=True):
            writer.writerow([path, *classes, *(f"{share:.6f}" for share in shares)])
