"""The folder through which a sweep and its workers talk, as launchers tell nothing until all is over."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mnistlab.files import patiently, write_text
from mnistlab.sweep.plan import Trial


@dataclass(frozen=True)
class StatusFolder:
    path: Path

    @property
    def log_file(self) -> Path:
        return self.path / "launcher.log"

    def create(self) -> None:
        self.path.mkdir()
        self.log_file.touch()

    @property
    def in_reach(self) -> bool:
        """Whether this process shares the sweep's disk. The folder is no sign: Hydra makes it anywhere."""
        return self.log_file.exists()

    def claim(self, trial: Trial, worker: int) -> bool:
        """Only the first local worker that asks gets the trial."""
        with suppress(FileExistsError), (self.path / f"{trial.id}.claim").open("x") as file:
            file.write(str(worker))
            return True
        return False

    def claimant(self, trial: Trial) -> str | None:
        path = self.path / f"{trial.id}.claim"
        return path.read_text() if path.exists() else None

    def post(self, trial: Trial, **note: str | None) -> None:
        if self.in_reach:
            write_text(self.path / f"{trial.id}.json", json.dumps(note))

    def read(self, trial: Trial) -> dict[str, str | None]:
        """Empty until the trial is taken up. `run` names its folder, and `error` comes when it is over."""
        path = self.path / f"{trial.id}.json"
        return dict(json.loads(patiently(path.read_bytes))) if path.exists() else {}

    def stop(self) -> None:
        (self.path / "stop").touch()

    @property
    def stopped(self) -> bool:
        return (self.path / "stop").exists()
