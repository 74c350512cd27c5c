"""Bringing one MLflow run up to date with its folder. Doing it again adds nothing."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from itertools import islice
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, Metric, Param, Run, RunTag

from mnistlab.config.tree import flatten
from mnistlab.credentials import Redactor
from mnistlab.errors import MnistlabError
from mnistlab.records.consistency import disagreeing, points
from mnistlab.records.folder import Journal, RunFolder, Summary
from mnistlab.records.receipt import Receipt, Setup
from mnistlab.tracking.artifacts import upload_run
from mnistlab.tracking.destination import SWEEP_NAME_TAG, SWEEP_TAG, TRIAL_TAG, experiment_name
from mnistlab.tracking.experiments import all_experiments, experiment_for
from mnistlab.tracking.store import reason
from mnistlab.tracking.tags import ID_TAG, PARENT_TAG, SOURCE, is_view, parent_tags, update_parent

VERDICT_TAG, LABELS_TAG = "mnistlab.verdict", "mnistlab.labels"
# MLflow's limits. It refuses a whole batch for one key or value that is past them.
BATCH, KEY_LENGTH, VALUE_LENGTH = 1000, 250, 6000


class UploadFailed(MnistlabError):
    """One run's files were not taken, which says nothing of the next run's."""


class View:
    _journal: Journal
    _reached: dict[str, int]  # the last step of each metric. They are sent in order, so MLflow has the rest
    _tags: dict[str, str]

    def __init__(self, client: MlflowClient, folder: RunFolder) -> None:
        self._client, self.folder = client, folder
        self._run: Run | None = None
        self._status = ""

    @property
    def finished(self) -> bool:
        return self._run is not None and self._status == "FINISHED"

    def update(self) -> str:
        """Return MLflow's id of the run."""
        # A request that fails may still have arrived, so after a failure the view asks again what is there.
        known, self._run = self._run, None
        self.folder.summary()  # taking the lock would bring back a folder that has been removed
        with FileLock(self.folder / ".mlflow.lock"):
            summary = self._summary()  # before the metrics, so that a finished run has them all
            has_ended = summary.is_script and summary.status.upper() != self._status  # only now is all known
            if known and summary.verdict == self._tags.get(VERDICT_TAG) and not has_ended:
                run, setup = known, None
            else:
                setup = Setup.read(self.folder / "setup.json")
                run = self._attach(summary, setup)
            status = summary.status.upper()
            news = bool(setup) or status != self._status
            try:
                self._send_record(run, summary, setup, news)
            finally:  # whatever could not be sent, the run has ended
                if status != self._status:
                    self._send_status(run.info.run_id, status, summary.ended)
                if news and (parent := run.data.tags.get(PARENT_TAG)):
                    update_parent(self._client, run.info.experiment_id, parent)
        self._run = run
        return str(run.info.run_id)

    def _summary(self) -> Summary:
        """MLflow shows more than the receipt, so it gets a verdict only if the rest agrees with that."""
        summary = self.folder.summary()
        if summary.verdict and disagreeing(self.folder, Receipt.read(self.folder / "receipt.json")):
            return replace(summary, verdict=None)
        return summary

    def _attach(self, summary: Summary, setup: Setup) -> Run:
        run = find(self._client, summary.id)
        if run and summary.verdict and self._misleads(run, summary):
            self._client.delete_run(run.info.run_id)  # parameters and metrics cannot be taken back
            run = None
        run = run or self._create(summary, setup)
        self._journal, self._tags, self._status = self.folder.metrics(), dict(run.data.tags), run.info.status
        self._reached = {metric.key: metric.step for metric in run.data.to_proto().metrics}
        return run

    def _misleads(self, run: Run, summary: Summary) -> bool:
        """Whether it was filled from a record that said other things than the one that has the verdict."""
        receipt = Receipt.read(self.folder / "receipt.json")
        checked = {(_metric_key(name), step, value) for name, step, value in points(receipt.epochs, receipt)}
        labels = _labels_digest(summary, receipt)
        histories = (self._client.get_metric_history(run.info.run_id, key) for key in {p[0] for p in checked})
        return (
            run.data.tags.get(LABELS_TAG, labels) != labels
            or any(run.data.params.get(p.key, p.value) != p.value for p in _params(receipt))
            or not {(m.key, m.step, m.value) for history in histories for m in history} <= checked
        )

    def _create(self, summary: Summary, setup: Setup) -> Run:
        experiment, start = experiment_for(self._client, experiment_name()), _milliseconds(summary.created)
        marks = SOURCE | {ID_TAG: summary.id, LABELS_TAG: _labels_digest(summary, setup)}
        tags = _users_tags(summary) | marks | parent_tags(self._client, experiment, summary.tags, start)
        name = summary.name or "-".join(filter(None, [summary.model, summary.dataset, summary.id[:6]]))
        name = tags.pop("mlflow.runName", name)
        return self._client.create_run(experiment, start, tags, name[-KEY_LENGTH:])

    def _send_record(self, run: Run, summary: Summary, setup: Setup | None, news: bool) -> None:
        """`setup` is given for a run that has just been looked up. A verdict is sent after all else."""
        client, run_id, stale = self._client, run.info.run_id, self._tags.get(VERDICT_TAG) != summary.verdict
        if stale and VERDICT_TAG in self._tags:
            client.delete_tag(run_id, VERDICT_TAG)
            del self._tags[VERDICT_TAG]
        if setup:
            if summary.dataset and not (run.inputs and run.inputs.dataset_inputs):
                client.log_inputs(run_id, [DatasetInput(_dataset(summary, setup))])
            client.log_batch(run_id, params=[p for p in _params(setup) if p.key not in run.data.params])
        self._send_tags(run_id, (_provenance(setup) if setup else {}) | _results(summary))
        metrics = self._new_metrics()
        while batch := list(islice(metrics, BATCH)):
            client.log_batch(run_id, metrics=batch)
        if summary.status == "finished" or (news and summary.status != "running"):
            try:
                upload_run(client, run.info, self.folder, settled=self._status == "FINISHED" and not stale)
            except Exception as error:
                raise UploadFailed(f"run {summary.id} is there without its files: {reason(error)}") from None
        if summary.verdict:
            self._send_tags(run_id, {VERDICT_TAG: summary.verdict})

    def _new_metrics(self) -> Iterator[Metric]:
        for entry in self._journal.read():
            step, time = entry.pop("step"), int(entry.pop("time") * 1000)
            for name, value in entry.items():
                key = _metric_key(name)
                if step > self._reached.get(key, -1):
                    self._reached[key] = step
                    yield Metric(key, value, time, step)

    def _send_tags(self, run_id: str, tags: dict[str, str]) -> None:
        new = {key: value for key, value in _fitted(tags).items() if self._tags.get(key) != value}
        self._client.log_batch(run_id, tags=[RunTag(*tag) for tag in new.items()])
        self._tags |= new

    def _send_status(self, run_id: str, status: str, ended: str | None) -> None:
        if status == "RUNNING":
            self._client.update_run(run_id, status)
        else:
            self._client.set_terminated(run_id, status, _milliseconds(ended) if ended else None)
        self._status = status


def find(client: MlflowClient, run_id: str) -> Run | None:
    """The MLflow run that shows a run of mnistlab, in whichever experiment."""
    if not run_id.isalnum():
        return None
    found = client.search_runs(all_experiments(client), f"tags.`{ID_TAG}` = '{run_id}'")
    return next(filter(is_view, found), None)


def _metric_key(name: str) -> str:
    """A script names its own. MLflow groups them at a slash, and refuses what looks like a way up."""
    parts = [part if part.strip(".") else "_" for part in re.sub(r"[^\w./ -]", "_", name).split("/")]
    return re.sub(r"^\.\.", "_", "/".join(parts))[:KEY_LENGTH]


def _fitted(entries: dict[str, Any]) -> dict[str, str]:
    return {
        re.sub(r"[^\w. -]", "_", key)[:KEY_LENGTH]: str(value)[:VALUE_LENGTH]
        for key, value in entries.items()
    }


def _dataset(summary: Summary, setup: Setup) -> Dataset:
    facts = setup.dataset
    return Dataset(summary.dataset, facts.digest[:32], "mnistlab", "{}", profile=json.dumps(facts.sizes))


def _params(setup: Setup) -> list[Param]:
    values = _fitted(flatten(Redactor().redact_tree(setup.config)))
    return [Param(key, value) for key, value in values.items() if not key.startswith("run.")]


def _users_tags(summary: Summary) -> dict[str, str]:
    """Without any that would pass for mnistlab's word, such as a verdict."""
    return {
        key: value
        for key, value in _fitted(Redactor().redact_tree(summary.tags)).items()
        if not key.lower().startswith("mnistlab.") or key in (TRIAL_TAG, SWEEP_TAG, SWEEP_NAME_TAG)
    }


def _labels_digest(summary: Summary, setup: Setup) -> str:
    labels = [
        summary.model,
        summary.dataset,
        summary.name,
        summary.tags,
        summary.dataset and setup.dataset.digest,
    ]
    return hashlib.sha256(json.dumps(labels, sort_keys=True).encode()).hexdigest()[:16]


def _results(summary: Summary) -> dict[str, str]:
    results = {"mnistlab.guarantee": summary.guarantee, "mnistlab.fingerprint": summary.fingerprint}
    return {key: value for key, value in results.items() if value}


def _provenance(setup: Setup) -> dict[str, str]:
    facts: dict[str, Any] = flatten(setup.environment.model_dump(exclude_none=True))
    facts |= {"dataset_digest": setup.dataset.digest, "numerics_version": setup.numerics_version}
    facts |= {"parent": setup.parent.receipt.run_id} if setup.parent else {}
    tags = {f"mnistlab.{key}": str(value) for key, value in facts.items()}
    return tags | ({"mlflow.source.git.commit": str(facts["git.commit"])} if "git.commit" in facts else {})


def _milliseconds(moment: str) -> int:
    return int(datetime.fromisoformat(moment).timestamp() * 1000)
