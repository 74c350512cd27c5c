"""Finding out whether a script's bundle is enough for a reader, before it is sent."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from mnistlab.data.names import some_of
from mnistlab.data.progress import Progress
from mnistlab.errors import InputError
from mnistlab.records.stored_run import StoredRun
from mnistlab.repro.bundle.script import PackedInputs
from mnistlab.repro.judge import judge
from mnistlab.repro.replay import Options, replay, script_job
from mnistlab.repro.timings import TIMED_STAGES


def find_gaps(packed: PackedInputs, home: Path, progress: Progress | None) -> list[str]:
    """Return a warning for each reason why the unpacked bundle `home` may not verify elsewhere.

    If it needs no data from the reader, its first step is replayed in an empty directory.
    """
    receipt = packed.receipt
    warnings = [f"the script overwrote {some_of(packed.lost, 3)}, and the run has no copy"] * bool(
        packed.lost
    )
    if data_names := [name for name in packed.redacted if name not in receipt.context.config_files]:
        hint = "If the script trains on that text and it is no credential, pass --keep-credentials"
        warnings.append(f"what looks like a credential was redacted in {some_of(data_names, 3)}\n{hint}")
    if receipt.context.uses_network:
        warnings.append("the script used the network, which a reader may need too")
    if packed.omitted or not receipt.digests:
        return warnings
    with TemporaryDirectory() as directory:
        options = Options(steps=1, trust_code=True, changes={"dataset.source": directory}, limits=None)
        try:
            job = replace(script_job(StoredRun(receipt, home), options), expected=receipt.digests)
            result = judge("the bundle", receipt, replay(job, progress))
            divergence = result.first_divergence
            failure = result.message if divergence and divergence.stage not in TIMED_STAGES else None
        except InputError as error:
            failure = str(error)
    return warnings + [f"in an empty directory, the bundle does not repeat the first step: {failure}"] * bool(
        failure
    )
