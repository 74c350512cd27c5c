"""Decode a folder's images, one after another: python -m benchmarks.peers.with_pillow FOLDER"""

import os
import sys

import numpy as np
from PIL import Image

images = [
    np.asarray(Image.open(f"{folder}/{name}"))
    for folder, _, names in os.walk(sys.argv[1])
    for name in names
    if name.lower().endswith((".jpg", ".jpeg", ".png"))
]
