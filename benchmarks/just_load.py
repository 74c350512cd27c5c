"""Load a dataset and do nothing with it: python -m benchmarks.just_load PATH"""

import sys

from mnistlab.data.load import load_dataset

if __name__ == "__main__":
    load_dataset(sys.argv[1])
