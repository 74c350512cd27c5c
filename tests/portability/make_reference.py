"""Write those of the receipts for `verify-repro --reference` that are missing."""

import shutil
from contextlib import chdir
from tempfile import TemporaryDirectory

import mnistlab
from mnistlab.repro.verify import REFERENCE

RUNS = {
    "cnn": "cnn trainer.max_steps=200 trainer.batch_size=12 optimizer.lr=0.003",
    "mlp": "mlp trainer.max_steps=1000 trainer.batch_size=20 optimizer=adam schedule=cosine model.init=singa",
    "resnet": "resnet18 trainer.max_steps=200 trainer.batch_size=16 model.width=8 model.dropout=0.1 "
    "augment.crop=2 loss.label_smoothing=0.1 trainer.clip_norm=5",
    "vgg": "vgg trainer.max_steps=30 trainer.batch_size=8 model.stages=[[16,24],[40]]",
    "vit": "vit trainer.max_steps=60 trainer.batch_size=16 model.width=16 model.depth=1 model.dropout=0.1 "
    "optimizer=adamw",
}

with TemporaryDirectory() as folder, chdir(folder):
    for name, words in RUNS.items():
        if (REFERENCE / f"{name}.json").exists():
            continue
        model, *overrides = words.split()
        run = mnistlab.train(model, "mnist-mini", "run.track=false", *overrides)
        shutil.copyfile(run.run_dir / "receipt.json", REFERENCE / f"{name}.json")
        print(name, run.fingerprint, run.epochs[-1]["test_accuracy"])
