"""Training with today's config files and code, against other such runs or a committed baseline."""

import shlex
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mnistlab.api.run import ScriptRequest
from mnistlab.config.compose import compose
from mnistlab.config.flags import Request
from mnistlab.credentials import Redactor
from mnistlab.errors import InputError, MnistlabError
from mnistlab.records.folder import find_run
from mnistlab.records.receipt import Receipt
from mnistlab.records.stored_run import StoredRun, require_model
from mnistlab.repro.explain import Side, explained
from mnistlab.repro.judge import Verification
from mnistlab.repro.replay import Job, Options, ScriptJob, job_for, replay
from mnistlab.repro.script_check import judge_replay


def _script_job(request: Request, options: Options) -> ScriptJob:
    if keys := request.settings().keys() - {"seed"}:
        raise InputError(f"a script has no {keys.pop()}\nPut its own arguments after --")
    script, *args = (
        str(word) for word in (request.model, request.dataset, *request.overrides) if word is not None
    )
    config = ScriptRequest(script, args, request.flags.get("seed") or 0).create_config(Redactor())
    return ScriptJob(
        config, args, Path.cwd(), steps=options.steps, allow_side_effects=options.allow_side_effects
    )


def _job(request: Request, options: Options) -> Job | ScriptJob:
    return _script_job(request, options) if request.is_script else fresh_job(request, options)


def fresh_job(request: Request, options: Options) -> Job:
    job = Job(compose(request), steps=options.steps)
    if donor := job.spec.config.run.init_from:
        run = StoredRun.read(require_model(find_run(donor)))
        return replace(job, parent=("weights", job_for(run, replace(options, steps=None))))
    return job


def self_consistency(request: Request, runs: int, options: Options) -> tuple[Verification, Receipt]:
    job = _job(request, options)
    first = replay(job, options.progress)
    if first.failure:
        raise MnistlabError(first.failure)
    if not (record := first.receipt).digests:
        raise InputError(f"{request.model} trained nothing, so there is nothing to reproduce")
    parts = [request.model] if request.is_script else [request.model, request.dataset]
    name = " ".join(str(part) for part in parts if part) or "the experiment"
    varied = record.environment.threads if record.guarantee == "portable" else None
    again = replace(job, expected=record.digests, avoid_threads=varied)
    for _ in range(runs - 1):
        replayed = replay(again, options.progress)
        result = judge_replay(name, record, replayed, again, options.progress)
        if result.first_divergence:
            sides = _side(record, job), _side(replayed.receipt, again)
            return explained(result, *sides, options.progress), record
    if not first.complete:
        message = f"the first {len(record.digests):,} steps of {runs} fresh runs match; no more were taken"
        return replace(result, message=message, claimed_fingerprint=None, claimed_accuracy=None), record
    message = f"{runs} fresh runs agree: {result.message}"
    return replace(result, verdict="self-consistent", message=message), record


def update_baseline(request: Request, path: Path, runs: int, options: Options) -> Verification:
    """Only a result that repeats becomes a baseline."""
    if path.suffix.lower() != ".json" or (path.parent / "run.json").exists():
        raise InputError(f"{path} cannot be a baseline\nName a .json file outside any run folder")
    result, receipt = self_consistency(request, runs, options)
    if not result.reproduced:
        return replace(result, notes=[*result.notes, f"{path} was not written"])
    path.parent.mkdir(parents=True, exist_ok=True)
    receipt.write(path)
    return replace(result, message=f"{result.message}\n{path} now holds this result")


def against_baseline(request: Request, path: Path, options: Options) -> Verification:
    if not path.is_file():
        raise InputError(f"the baseline {path} does not exist\nWrite it by adding --update")
    baseline = Receipt.read(path)
    if not (request.model or request.dataset or request.overrides) and (script := baseline.script):
        if not options.trust_code:
            command = shlex.join([str(path), "--", script.file, *script.args])
            raise InputError(f"name the script to run\nTry: mnistlab verify-repro --against {command}")
        request = Request(script.file, None, script.args, {"seed": baseline.config.get("seed")})
    if isinstance(job := _job(request, options), Job):
        job = replace(job, spec=replace(job.spec, legacy=baseline.legacy))
    elif baseline.script and baseline.digests:  # its files are hidden from this run, as they were from that
        threads = None if baseline.guarantee == "portable" else baseline.environment.threads
        job = replace(job, record=baseline, threads=threads)
    else:
        raise InputError(f"{path} is not the receipt of a script that trained\nWrite it anew with --update")
    replayed = replay(job, options.progress)
    result, today = judge_replay(str(path), baseline, replayed, job, options.progress), replayed.receipt
    if not result.first_divergence:
        return result
    result.notes.append("if the change is meant, accept it by adding --update")
    old = Side(baseline, _old_job(baseline, today, options))
    return explained(result, old, _side(today, job), options.progress)


def _side(receipt: Receipt, job: Job | ScriptJob) -> Side:
    """A script's step is not taken again: its digests tell the stage."""
    return Side(receipt, job if isinstance(job, Job) else None)


def _components(receipt: Receipt) -> list[object]:
    model, loss, step = (receipt.config.get(key) for key in ("model", "loss", "step"))
    return [model, {"weight": None} | loss if isinstance(loss, dict) else loss, step]


def _old_job(baseline: Receipt, today: Receipt, options: Options) -> Job | None:
    """A baseline holds no source or data, so it can be replayed only while those are as they were."""
    if not baseline.script and (baseline.sources, baseline.dataset.digest) == (
        today.sources,
        today.dataset.digest,
    ):
        # A baseline that builds exactly today's model, loss and step runs no code but the user's.
        same_code = not baseline.parent and _components(baseline) == _components(today)
        with suppress(InputError):
            return job_for(StoredRun(baseline), replace(options, trust_code=options.trust_code or same_code))
    return None
