"""The process in which a script is replayed. It takes one job, as a script leaves its process changed."""

import os
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil

from mnistlab.api.run import script_setup
from mnistlab.credentials import REDACTED, Redactor
from mnistlab.errors import InputError
from mnistlab.processes import Channel, requests
from mnistlab.records.receipt import Receipt, ScriptContext
from mnistlab.records.script import changed_inputs
from mnistlab.repro.limits import Forecast
from mnistlab.repro.replay import Replayed, ScriptDetails, ScriptJob
from mnistlab.repro.timings import accelerate_clocks
from mnistlab.scripts.execute import Execution, ExitStatus
from mnistlab.scripts.instrumentation import ProcessSettings, ReplaySettings
from mnistlab.scripts.learning import Update
from mnistlab.scripts.path_classifier import PathClassifier, to_prefix
from mnistlab.scripts.recording.access_log import LogSettings
from mnistlab.scripts.recording.host_inputs import restore_variables
from mnistlab.scripts.recording.syscall_monitor import MonitorProcess
from mnistlab.scripts.sandbox.layers import Sandbox, enter_sandbox
from mnistlab.scripts.sandbox.staging import Stager, View
from mnistlab.training.threads import default_threads, other_than

OPTION = "--allow-side-effects"
MAX_ERROR_LINES = 12
SET_OF_PATHS = re.compile(rb"\bset\([^)]")
# A script that lacks a file, a library, a permission or a server has not shown that the record is wrong.
ENVIRONMENT_ERROR = re.compile(
    r"ModuleNotFoundError|FileNotFoundError|PermissionError|[Ee]rrno \d|ConnectionError"
)


class ScriptReplay:
    def __init__(self, job: ScriptJob, scratch_directory: Path, channel: Channel) -> None:
        self._job, self._channel, self._own_directory = job, channel, scratch_directory / "own"
        self._context = job.record.context if job.record and job.restores_context else ScriptContext()
        self._restored_names: list[str] = []
        self._own_directory.mkdir()
        threads = job.threads or other_than(job.avoid_threads, max(1, default_threads() // job.at_once))
        self._setup = script_setup(job.config, threads, None)
        if job.record:
            self._setup = self._setup.model_copy(update={"format": job.record.format})
        self._recorded_steps = len(job.record.digests) if job.record else None
        self._planned_steps = min(filter(None, [self._recorded_steps, job.steps]), default=None)
        self._forecast = Forecast(self._planned_steps or 0, job.limits)
        self._sandbox = enter_sandbox(
            scratch_directory, str(job.home.resolve()), self._context, self._stage_files
        )

    def _stage_files(self, view: View, classifier: PathClassifier) -> list[str]:
        job = self._job
        names = [argument.rpartition("=")[2] for argument in job.args]
        if job.record:
            (stager := Stager(view, classifier, job.record, job.saved)).stage_files()
            self._restored_names = sorted(set(stager.changed_names))
            names += [*job.record.outputs, *job.record.inputs]
        paths = {classifier.to_path(name) for name in names if "\0" not in name}
        return sorted(paths | set(map(os.path.dirname, paths)))

    def _require_confinement(self) -> None:
        record = self._job.record
        if self._sandbox.has_barrier or self._job.allow_side_effects:
            return
        if not (record and record.has_script_context):
            reason = "no record shows that the script writes only through Python"
        elif record.context.external_writer:
            reason = f"{record.context.external_writer} works outside Python"
        else:
            return
        raise InputError(
            f"this system cannot keep a replay from changing your files, and {reason}\n"
            f"Verify on Linux 5.13 or later, or pass {OPTION}"
        )

    def _create_settings(self, sandbox: Sandbox) -> ProcessSettings:
        log_settings, writable_prefixes = LogSettings(self._own_directory, sandbox.classifier), None
        if sandbox.redirection:
            log_settings = log_settings._replace(
                to_real_path=sandbox.redirection.to_real_path, locate=sandbox.redirection.locate
            )
            if sandbox.has_barrier or not self._job.allow_side_effects:
                writable_prefixes = tuple(map(to_prefix, sandbox.writable_directories))
        self._monitor_id = MonitorProcess().attach(log_settings, writable_prefixes)
        replay = ReplaySettings(sandbox.redirection, self._context.cpu_counts, self._job.allow_side_effects)
        return ProcessSettings(log_settings, self._monitor_id, self._setup.has_script_context, replay)

    def run(self) -> NoReturn:
        job, sandbox, script = self._job, self._sandbox, self._setup.script
        assert script
        self._require_confinement()
        paths = [sandbox.to_visible_path(script.file), sandbox.classifier.to_path(script.file)]
        if not (path := next(filter(os.path.isfile, paths), None)):
            raise InputError(f"there is no file {paths[-1]}")
        os.dup2(os.open(self._own_directory / "stderr", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
        restore_variables(self._context.variables)
        sys.dont_write_bytecode, os.environ["PYTHONDONTWRITEBYTECODE"] = True, "1"
        self._execution = Execution(self._setup, self._create_settings(sandbox), self._on_update)
        if job.accelerates_clocks:
            accelerate_clocks(sandbox.classifier)
        import_paths = [*map(sandbox.to_visible_path, self._context.import_paths)]
        status = self._execution.run(path, [script.file, *_restore_credentials(job.args)], import_paths)
        self._send_result(not status.code, status)

    def _on_update(self, update: Update) -> None:
        job = self._job
        self._channel.progress("replaying", update.number, self._planned_steps)
        has_diverged = job.expected and job.expected[update.number - 1 : update.number] != [update.digest]
        if has_diverged or update.number == job.steps != self._recorded_steps:
            self._send_result(False, ExitStatus())
        try:
            self._forecast.after(update.number)
        except InputError as error:
            self._exit("error", str(error))

    def _send_result(self, is_complete: bool, status: ExitStatus) -> NoReturn:
        """Exit without returning to the script, which may catch any exception."""
        try:
            receipt, files = self._execution.create_receipt(self._job.record)
            failure = self._describe_failure(status, files.credentials) if status.code else None
            self._require_no_denial(has_failed=bool(failure))
            if failure:
                self._require_valid_failure(failure, receipt)
            details = ScriptDetails(
                restored_names=self._restored_names,
                timing_names=sorted(self._execution.curves.timing_names),
                other_outputs=[*dict.fromkeys(Path(name).name for name in files.other_outputs)],
                tensor_summaries=files.tensor_summaries,
                may_hash_other_paths=self._is_relocated(receipt)
                and any(map(SET_OF_PATHS.search, files.sources.files.values())),
            )
            result = Replayed(receipt=receipt, complete=is_complete, failure=failure, script=details)
        except Exception as error:
            self._exit("error", _format_error(error))
        self._exit("done", result.model_dump(mode="json"))

    def _is_relocated(self, receipt: Receipt) -> bool:
        """Return whether the script used absolute paths into its project that the run did not see."""
        is_restored = self._context.working_directory and not self._sandbox.redirection
        return bool(self._job.record and receipt.context.working_directory and not is_restored)

    def _exit(self, message_type: str, payload: object) -> NoReturn:
        """Kill the script's processes, which would outlive this one, and answer. The monitor ends later."""
        with suppress(AttributeError, ValueError):  # torch's handler would raise for each DataLoader worker
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if process.pid != self._monitor_id:
                    process.kill()
        self._channel.send(message_type, payload)  # type: ignore[arg-type]
        os._exit(0)

    def _describe_failure(self, status: ExitStatus, credentials: set[str]) -> str:
        """The end of stderr has the traceback, also where a library such as Hydra prints it and exits."""
        text = (self._own_directory / "stderr").read_bytes()[-1 << 14 :].decode(errors="replace")
        lines = text.rpartition("Traceback (most recent call last):")[2].splitlines()
        lines = [line for line in lines if line.strip(" ^~")][-MAX_ERROR_LINES:]
        message = "\n".join([f"the script failed: {str(status.error).partition('\n')[0]}", *lines])
        if redirection := self._sandbox.redirection:
            message = message.replace(redirection.to_redirected_path(os.sep), os.sep)
        (redactor := Redactor()).credentials |= credentials
        return redactor.redact_text(message)

    def _require_no_denial(self, has_failed: bool) -> None:
        log = self._execution.log
        if paths := [path for path in log.notes["denied"] if log.classifier.is_user_path(path)]:
            raise InputError(
                f"the replay was kept from changing {paths[0]}, which the script writes outside Python\n"
                "Verify on Linux with user namespaces, where a replay gets a private copy"
            )
        if has_failed and (request := next(iter(log.notes["denied request"]), None)):
            raise InputError(
                f"the script failed, as a replay may not send {request}\nPass {OPTION} to allow it"
            )

    def _require_valid_failure(self, failure: str, receipt: Receipt) -> None:
        """Raise unless the failure is evidence against the record."""
        record = self._job.record
        recorded_inputs, classifier = record.inputs if record else {}, self._sandbox.classifier
        absent = [name for name in recorded_inputs if name not in receipt.inputs]
        if missing := [name for name in absent if not classifier.is_cache(classifier.to_path(name))]:
            hint = "Name the directory that it ran in with --data PATH"
            raise InputError(f"its data is missing: {missing[0]}, and {failure}\n{hint}")
        lacks_credentials = record and (record.context.redacted or REDACTED in " ".join(self._job.args))
        if not receipt.digests or ENVIRONMENT_ERROR.search(failure) or lacks_credentials:
            hints = [f"{name} has changed" for name in changed_inputs(recorded_inputs, receipt.inputs)[:5]]
            if lacks_credentials:
                hints.append("Its credentials were not recorded. For --api-token, set the variable API_TOKEN")
            raise InputError("\n".join([failure, *hints]))


def _restore_credentials(args: list[str]) -> list[str]:
    """Take the value of a redacted option such as `--hf-token` from the variable `HF_TOKEN`, if it is set."""
    restored = []
    for previous, argument in zip(["", *args], args, strict=False):
        option = previous if argument == REDACTED else argument.partition("=")[0]
        value = os.environ.get(re.sub(r"\W", "_", option.lstrip("-+")).upper(), REDACTED)
        restored.append(argument.removesuffix(REDACTED) + value if argument.endswith(REDACTED) else argument)
    return restored


def _format_error(error: Exception) -> str:
    return str(error) if isinstance(error, InputError) else f"the replay failed: {error!r}"


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    channel = Channel()
    job, scratch_directory = next(requests())
    null = os.open(os.devnull, os.O_WRONLY)
    for descriptor in (1, 2):  # the script's output was shown when it first ran
        os.dup2(null, descriptor)
    try:
        ScriptReplay(job, scratch_directory.resolve(), channel).run()
    except Exception as error:
        channel.send("error", _format_error(error))
        os._exit(0)
