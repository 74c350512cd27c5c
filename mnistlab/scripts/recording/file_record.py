"""The part of a script's record that concerns files and the environment, with its credentials redacted."""

import hashlib
import os
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mnistlab.credentials import REDACTED, Redactor
from mnistlab.records.receipt import DataFacts, Receipt, ScriptContext
from mnistlab.records.script import COPIES, DirectoryState, source_base
from mnistlab.records.sources import Sources, of_script
from mnistlab.records.tensor_files import TensorSummary, summarize_tensor_file
from mnistlab.scripts.recording.access_log import AccessLog
from mnistlab.scripts.recording.manifest import Manifest

# These write files only through Python, or through functions in `file_audit.NATIVE_OPENERS`.
PYTHON_WRITERS = {
    *("PIL", "einops", "hydra", "lightning", "matplotlib", "omegaconf", "pytorch_lightning", "rich"),
    *("safetensors", "scipy", "sklearn", "timm", "torchmetrics", "torchvision", "tqdm", "yaml"),
}


@dataclass(frozen=True)
class FileRecord:
    sources: Sources
    receipt_fields: dict[str, Any]
    copies: dict[str, bytes | Path]  # by digest: configuration files, and inputs that were overwritten
    directory_state: DirectoryState
    tensor_summaries: dict[str, TensorSummary]
    other_outputs: list[str]  # the names of the files that hold no tensors
    credentials: set[str]

    def save(self, run_directory: Path) -> None:
        self.sources.save(run_directory / "source")
        self.directory_state.write(run_directory)
        for digest, copy in self.copies.items():
            (path := run_directory / COPIES / digest).parent.mkdir(exist_ok=True)
            path.write_bytes(copy) if isinstance(copy, bytes) else shutil.move(copy, path)


class FileRecorder:
    def __init__(self, log: AccessLog, script_name: str, is_monitored: bool, saves_configs: bool) -> None:
        self._log, self._start_time = log, time.time()
        self._is_monitored, self._saves_configs = is_monitored, saves_configs
        self._script_path = log.classifier.to_path(script_name)
        self._initial_variables = dict(os.environ)
        self._redactor, self._file_credentials = Redactor(), set[str]()

    def finish(self, args: Sequence[str], record: Receipt | None) -> FileRecord:
        """Stop recording. The source and the inputs of `record` count whether they were read or not."""
        log, classifier = self._log, self._log.classifier
        locations = record.context.source_locations if record else {}
        base = source_base(classifier.working_directory, self._script_path)
        for name in record.sources if record else ():
            log.record_read(classifier.to_path(locations.get(name, f"{base}/{name}")))
        log.finish()
        with log.suspend():
            self._redactor.redact_arguments(args)  # to find their credentials elsewhere
            manifest = Manifest(log, base, self._script_path, locations)
            return self._create_record(manifest, of_script(manifest.sources, Path(base)), args, record)

    def _create_record(
        self, manifest: Manifest, sources: Sources, args: Sequence[str], record: Receipt | None
    ) -> FileRecord:
        external_writer = self._find_external_writer(manifest, sources, args)
        inputs = manifest.compute_inputs(record.inputs if record else ())
        is_config = {name: name in record.context.config_files for name in record.inputs} if record else {}
        configs = manifest.read_config_files(inputs, is_config) if self._saves_configs else {}
        copies: dict[str, bytes | Path] = {}
        redacted_files = []
        for name, digest in inputs.items():
            if name in configs:
                content = self._redact_config(name, configs[name])
                inputs[name] = hashlib.sha256(content).hexdigest()
                copies[inputs[name]] = content
                redacted_files += [name] * (inputs[name] != digest)
            elif manifest.is_overwritten(name) and (copy := self._log.copy_directory / digest).is_file():
                copies[digest] = copy
        context = self._create_context(manifest, [*configs], redacted_files, external_writer)
        redact = self._redactor.redact_known  # a directory may be named after the arguments
        outputs = sorted(redact(manifest.to_name(path)) for path in manifest.list_output_paths())
        summaries = {
            redact(manifest.to_name(path)): summarize_tensor_file(path)
            for path in manifest.iterate_output_files()
        }
        tensor_summaries = {name: summary for name, summary in summaries.items() if summary}
        receipt_fields = {
            "dataset": DataFacts.of_inputs(inputs, outputs),
            "inputs": inputs,
            "outputs": outputs,
            "tensor_files": {name: summary.digest for name, summary in tensor_summaries.items()},
            "context": context,
        }
        return FileRecord(
            sources,
            receipt_fields,
            copies,
            manifest.get_directory_state().map_names(redact),
            tensor_summaries,
            [name for name, summary in summaries.items() if not summary],
            self._redactor.credentials | self._file_credentials,
        )

    def _create_context(
        self,
        manifest: Manifest,
        config_files: list[str],
        redacted_files: list[str],
        external_writer: str | None,
    ) -> ScriptContext:
        log, classifier, variables = self._log, self._log.classifier, self._redact_variables()
        redacted_variables = [
            name for name in variables if variables[name] != self._initial_variables.get(name)
        ]
        return ScriptContext(
            variables=variables,
            cpu_counts=log.notes["cpu count"],
            working_directory=classifier.working_directory if manifest.uses_absolute_paths() else None,
            project_root=classifier.to_name(classifier.project_prefix),
            import_paths=manifest.import_paths,
            source_locations=manifest.source_locations,
            config_files=sorted(config_files),
            redacted=[*redacted_variables, *redacted_files],
            external_writer=external_writer and self._redactor.redact_known(external_writer),
            uses_network="network" in log.notes["phase"],
        )

    def _redact_config(self, name: str, content: bytes) -> bytes:
        """The result depends on the file alone, so its digest is the same on every machine."""
        redacted = (redactor := Redactor(search_environment=False)).redact_file(name, content)
        self._file_credentials |= redactor.credentials
        return redacted

    def _redact_variables(self) -> dict[str, str | None]:
        """Return the initial value of each variable that the script read."""
        variables = {name: self._initial_variables.get(name) for name in sorted(self._log.notes["variable"])}
        return {
            name: value and (value if self._redactor.redact_value(name, value) == value else REDACTED)
            for name, value in variables.items()
        }

    def _find_external_writer(self, manifest: Manifest, sources: Sources, args: Sequence[str]) -> str | None:
        """Name what may have written a file without Python. Add what no hook saw to `manifest`."""
        commands = list(self._log.notes["command"])
        suspects = [f"the program {Path(word).name}" for command in commands for word in command.split()[:1]]
        if not self._is_monitored or "unobserved process" in self._log.notes["phase"]:
            arguments = [*args, *(word for command in commands for word in command.split())]
            manifest.add_unobserved_accesses([word.strip("'\"") for word in arguments], self._start_time)
        suspects[:0] = [f"the writer of {manifest.to_name(path)}" for path in manifest.list_native_writes()]
        if not self._is_monitored:
            suspects += [f"the library {name}" for name in sorted(sources.libraries - PYTHON_WRITERS)]
        return next(iter(suspects), None)
