"""The launchers: mnistlab's own processes or a plugin of Hydra's, and the settings that each gets."""

import re
from dataclasses import dataclass
from importlib.util import find_spec

import loky

from mnistlab.errors import InputError, unknown


@dataclass(frozen=True)
class Launcher:
    name: str
    plugin: str = ""
    choice: str = ""  # in Hydra's launcher group
    extra: str = ""
    settings: tuple[str, ...] = ()  # of hydra.launcher; {threads} is for each trial
    jobs_key: str | None = None

    @property
    def is_local(self) -> bool:
        return not self.plugin

    @property
    def outlives_sweep(self) -> bool:
        return self.name == "slurm"

    @property
    def requeues(self) -> bool:
        return self.plugin == "submitit"

    def overrides(self, jobs: int | None, threads: int) -> list[str]:
        settings = [*self.settings, *([f"{self.jobs_key}={jobs}"] if jobs else [])]
        own = [f"++hydra.launcher.{setting.format(threads=threads)}" for setting in settings]
        return [f"hydra/launcher={self.choice}", *own]


_ALL = (
    Launcher("local", jobs_key="n_jobs"),
    Launcher(
        "slurm",
        plugin="submitit",
        choice="submitit_slurm",
        extra="[slurm]",
        settings=("cpus_per_task={threads}", "max_num_timeout=20"),
        jobs_key="array_parallelism",
    ),
    Launcher("submitit-local", plugin="submitit", choice="submitit_local", extra="[slurm]"),
    Launcher(
        "ray",
        plugin="ray",
        choice="ray",
        extra="[ray]",
        settings=("ray.remote.num_cpus={threads}", "ray.init.include_dashboard=false"),
    ),
)
LAUNCHERS = {launcher.name: launcher for launcher in _ALL}


def find_launcher(name: str, jobs: int | None) -> Launcher:
    if not (launcher := LAUNCHERS.get(name)):
        raise unknown("launcher", name, LAUNCHERS)
    if launcher.plugin and not find_spec(f"hydra_plugins.hydra_{launcher.plugin}_launcher"):
        raise InputError(f"the {name} launcher is not installed\nRun: pip install 'mnistlab{launcher.extra}'")
    if jobs is not None and not (launcher.jobs_key and jobs > 0):
        raise InputError("--jobs must be above 0, and is for the local and slurm launchers")
    return launcher


def local_jobs(settings: list[str], jobs: int | None) -> int | None:
    """The local launcher has one key, n_jobs, which counts back from all the cores if it is negative."""
    for text in settings:
        key, _, value = text.lstrip("+").partition("=")
        if key != "hydra.launcher.n_jobs" or not re.fullmatch(r"-?[1-9]\d*", value):
            raise InputError(
                f"the local launcher does not take {text}\nIts one key is hydra.launcher.n_jobs=N, like -j"
            )
        jobs = int(value) if int(value) > 0 else max(1, loky.cpu_count() + 1 + int(value))
    return jobs
