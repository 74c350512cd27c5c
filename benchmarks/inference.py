"""How fast an exported `cnn` classifies MNIST."""

import csv
import sys
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from PIL import Image

import mnistlab
from benchmarks.measuring import medians, megabytes, run, seconds, timed
from benchmarks.tables import Options, Rows, against, cell
from mnistlab.data.dataset import Images
from mnistlab.data.load import load_dataset
from mnistlab.inference.card import Card

PREDICT = "mnistlab predict model.onnx"
FOLDER = (f"{PREDICT} images --csv", "benchmarks.peers.predicting model.pt images")
REQUESTS, CALLERS = 100_000, 8


def prepare(images: Images) -> None:
    mnistlab.train("cnn", "mnist", "trainer.max_steps=200", "run.track=false")
    mnistlab.export("latest", "model.onnx")
    with mnistlab.Runner("model.onnx") as runner:
        card = Card.read(runner.metadata, "model.onnx")
    weights = mnistlab.load_model().state_dict()
    torch.save({"weights": weights, "mean": card.mean[0], "std": card.std[0]}, "model.pt")
    Path("images").mkdir()
    for number, image in enumerate(images):
        Image.fromarray(image[..., 0]).save(f"images/{number:05}.png")
    Image.fromarray(255 - images[0, ..., 0]).convert("RGB").resize((1600, 1200)).save("photo.jpg")


def answers(command: str) -> set[tuple[str, str]]:
    return {(row["path"], row["class_1"]) for row in csv.DictReader(run(command).splitlines())}


def batch_milliseconds(images: Images) -> list[float]:
    import onnxruntime  # after mnistlab, which turns off its telemetry

    def block(job: Callable[[], Any]) -> float:
        time.sleep(0.1)  # until the other session's threads have stopped spinning
        return 1000 * medians(11, partial(timed, job))[0]

    session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
    with mnistlab.Runner("model.onnx") as runner:
        jobs = partial(runner.run, images), partial(session.run, None, {"images": images})
        return medians(9, *(partial(block, job) for job in jobs))


def queued(images: Images) -> str:
    process = psutil.Process()
    with mnistlab.Runner("model.onnx", workers=2, queue_size=64, threads=1) as runner:
        expected = np.concatenate([runner.run(part) for part in np.array_split(images, 100)])
        sizes = [megabytes(process)]

        def call(caller: int) -> None:
            pending, numbers = deque[Any](), range(caller, REQUESTS, CALLERS)
            for step, number in enumerate(numbers):
                row = number % len(images)
                pending.append((row, runner.run_async(images[row : row + 1], timeout=None)))
                while pending and (pending[0][1].done() or number == numbers[-1]):
                    row, future = pending.popleft()
                    if not np.abs(future.result()[0] - expected[row]).max() < 1e-3:  # NaN is wrong too
                        sys.exit("a queued request got a wrong answer")
                if step % 2000 == 0:
                    sizes.append(megabytes(process))

        with ThreadPoolExecutor(CALLERS) as callers:
            elapsed = timed(lambda: list(callers.map(call, range(CALLERS))))
    return f"{cell(elapsed)} s, +{max(sizes) - sizes[0]:.1f} MB"


def against_peers(options: Options) -> Rows:
    prepare(images := np.array(load_dataset("mnist").test.images))
    yield ["", "peer", "mnistlab", "peer", "ratio"]
    if len(set.intersection(*map(answers, FOLDER))) < 0.999 * len(images):
        sys.exit("predict and the torch script disagree")
    times = medians(options.rounds, *(partial(seconds, command) for command in FOLDER))
    yield [f"`predict` on {len(images):,} PNG files", "batched torch script", *against(*times)]
    yield ["`Runner.run`, batch 256", "bare session", *against(*batch_milliseconds(images[:256]), "ms")]
    for title, file in (("one image", "images/00000.png"), ("a 2-megapixel photo, redrawn", "photo.jpg")):
        (took,) = medians(options.rounds, partial(seconds, f"{PREDICT} {file}"))
        yield [f"`predict` on {title}", None, f"{cell(took)} s", None, None]
    yield [f"{REQUESTS:,} `run_async` requests from {CALLERS} threads", None, queued(images), None, None]
