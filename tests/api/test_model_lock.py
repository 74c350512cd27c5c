"""The API from several threads, from an observer and in a forked child."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import mnistlab
from mnistlab.training.events import Step

JOB = ("cnn", "mnist-mini", "run.track=false", "trainer.max_steps=4", "model.dropout=0.2")
NATIVE = (*JOB, "numerics=native")
FORKING = f"""
import faulthandler, os, mnistlab, torch

def train(**options):
    return mnistlab.train(*{("mlp", *JOB[1:4], "numerics=native")}, **options).fingerprint

def in_child(job):
    if not os.fork():
        faulthandler.dump_traceback_later(120, exit=True)
        try:
            print(job(), flush=True)
        except mnistlab.InputError as error:
            print(str(error).splitlines()[0], flush=True)
        os._exit(0)
    os.wait()

torch.set_num_threads(2)
print(train(), flush=True)
in_child(train)
train(observer=lambda event: type(event).__name__ == "Started" and in_child(train))
"""


def test_threads_take_turns(cli):
    def fingerprint(words):
        return mnistlab.train(*words).fingerprint

    jobs = [NATIVE, JOB, (*NATIVE, "seed=1")]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(fingerprint, jobs)) == list(map(fingerprint, jobs))


def test_an_observer_may_call_the_api_but_not_wait_for_a_thread_that_does(cli, monkeypatch):
    monkeypatch.setattr("mnistlab.api.model_lock.PATIENCE", 0)
    alone, seen = mnistlab.train(*JOB), []

    def observe(event):
        if isinstance(event, Step) and event.number == 2:
            seen.append(mnistlab.evaluate(alone.run_id).loss)
            with ThreadPoolExecutor() as pool, pytest.raises(mnistlab.InputError, match="take turns"):
                pool.submit(mnistlab.evaluate, alone.run_id).result()

    assert mnistlab.train(*JOB, observer=observe).fingerprint == alone.fingerprint
    assert seen == [alone.epochs[-1]["test_loss"]]


def test_a_forked_child_trains_unless_it_was_forked_within_a_run(cli):
    parent, child, within = subprocess.check_output([sys.executable, "-c", FORKING], text=True).splitlines()
    assert child == parent and "forked in the middle of a run" in within
