"""Judging a script's replay: setting its timings aside, and stating what was compared."""

from dataclasses import replace
from pathlib import Path

from mnistlab.data.names import some_of
from mnistlab.data.progress import Progress
from mnistlab.errors import InputError
from mnistlab.records.receipt import Receipt
from mnistlab.records.tensor_files import TensorSummary, summarize_tensor_file
from mnistlab.repro.divergence import Divergence
from mnistlab.repro.judge import Verification, judge
from mnistlab.repro.replay import Job, Replayed, ScriptJob, replay
from mnistlab.repro.timings import TIMED_STAGES, find_timing_files, find_timing_metrics


def judge_replay(
    subject: str, record: Receipt, replayed: Replayed, job: Job | ScriptJob, progress: Progress | None
) -> Verification:
    """If only a script's metrics or saved tensors differ, find its timings with a faster clock."""
    result, details = judge(subject, record, replayed), replayed.script
    if not (details and isinstance(job, ScriptJob)):
        return result
    timing_names = list(details.timing_names)
    stage = result.first_divergence and result.first_divergence.stage
    if stage in TIMED_STAGES and not replayed.failure:
        experiment = replay(replace(job, accelerates_clocks=True, expected=record.digests), progress)
        if experiment.script and experiment.receipt.digests == replayed.receipt.digests:
            metrics = find_timing_metrics(replayed.receipt, experiment.receipt)
            indices = find_timing_files(details.tensor_summaries, experiment.script.tensor_summaries)
            timing_names += [
                *sorted(metrics),
                *(n for i, n in enumerate(record.tensor_files) if i in indices),
            ]
            record = _remove_results(record, metrics, indices)
            replayed = replayed.model_copy(
                update={"receipt": _remove_results(replayed.receipt, metrics, indices)}
            )
            result = judge(subject, record, replayed)
    if replayed.failure and replayed.failure not in result.message:
        result.notes.append(replayed.failure)
    if details.restored_names:
        names = some_of(details.restored_names, 3)
        result.notes.append(f"{names} has changed since; the replay used the run's saved copy")
    if result.verdict == "reproduced":
        result.tensor_files = record.tensor_files
        absent = record.inputs.keys() - replayed.receipt.inputs.keys()
        _describe_coverage(result, record, absent, timing_names, details.other_outputs)
    return result


def _remove_results(receipt: Receipt, metrics: set[str], file_indices: set[int]) -> Receipt:
    epochs = [{name: x for name, x in entry.items() if name not in metrics} for entry in receipt.epochs]
    files = {name: x for i, (name, x) in enumerate(receipt.tensor_files.items()) if i not in file_indices}
    return receipt.model_copy(update={"epochs": epochs, "tensor_files": files})


def _describe_coverage(
    result: Verification,
    record: Receipt,
    absent_inputs: set[str],
    timing_names: list[str],
    other_outputs: list[str],
) -> None:
    metric_names = sorted({name for entry in record.epochs for name in entry} - {"step"})
    call_sites = [evaluation.call_site for evaluation in record.evaluations]
    output_count = sum(evaluation.output_count for evaluation in record.evaluations)
    result.compared = [f"{len(record.digests):,} training steps", "the final weights"]
    result.not_compared = ["the printed output"]
    for label, names in (
        ("the inputs", [name for name in record.inputs if name not in absent_inputs]),
        (f"{output_count:,} model outputs outside training, from", [f"({site})" for site in call_sites]),
        ("the tensors in", list(record.tensor_files)),
        ("the metrics", metric_names),
    ):
        result.compared += [f"{label} {some_of(names, 4)}"] * bool(names)
    if not record.has_script_context:
        result.not_compared.append("evaluation and saved tensors, which mnistlab 0.3.0 did not record")
    for label, names in (
        ("the absent inputs", sorted(absent_inputs)),
        ("the timings", timing_names),
        ("the other files that it wrote:", other_outputs),
    ):
        result.not_compared += [f"{label} {some_of(names, 4)}"] * bool(names)


def require_tensor_file(path: Path) -> TensorSummary:
    if not path.is_file():
        raise InputError(f"there is no file {path.absolute()}")
    if not (summary := summarize_tensor_file(str(path))):
        raise InputError(f"{path} holds no readable tensors\nName a file of torch.save, safetensors or NumPy")
    return summary


def match_checkpoint(result: Verification, record: Receipt, path: Path) -> Verification:
    """Require that the tensors in `path` are those of a file that the run saved."""
    if not (record.script and record.has_script_context):
        message = "--checkpoint needs a script's run from after mnistlab 0.3.0, which records saved tensors"
        return replace(result, verdict="cannot-check", message=message)
    summary = require_tensor_file(path)
    if name := next((name for name, digest in result.tensor_files.items() if digest == summary.digest), None):
        result.compared.append(f"{path}, which has the tensors of {name}")
        return result
    divergence = Divergence(
        None, "checkpoint", f"{path} has the tensors of no file that the replay reproduced"
    )
    return replace(
        result, verdict="diverged", first_divergence=divergence, message=f"the run differs {divergence}"
    )
