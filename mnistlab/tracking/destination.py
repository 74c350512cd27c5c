"""Which MLflow store is meant, and what may be said of it and sent to it."""

import logging
import os
import re

log = logging.getLogger(__name__)

LOCAL_FILE = "mlflow.db"  # where plain `mlflow ui` looks
LOCAL_URI = f"sqlite:///{LOCAL_FILE}"
TRIAL_TAG, SWEEP_TAG, SWEEP_NAME_TAG = "mnistlab.trial", "mnistlab.sweep", "mnistlab.sweep_name"


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or LOCAL_URI


def experiment_name() -> str:
    return os.environ.get("MLFLOW_EXPERIMENT_NAME") or "mnistlab"


def is_remote() -> bool:
    uri = tracking_uri()
    return not uri.startswith(("sqlite:", "file:")) and ("://" in uri or uri.startswith("databricks"))


def announce() -> None:
    if is_remote():
        log.info("tracking to %s", shown_uri())


def may_have_pictures(source: str) -> bool:
    """Without being asked: pictures of a user's own data stay on this machine."""
    from mnistlab.data.catalog import BUILTINS

    return not is_remote() or source in BUILTINS


def shown_uri() -> str:
    """Without its user name, password and query."""
    return re.sub(r"(^|(?<=://))((?!://).)*@", "", tracking_uri()).partition("?")[0]


def redacted(text: str) -> str:
    """Libraries quote the URI whole, or only the piece of it that they could not parse."""
    private = set(re.findall(r"\w+", tracking_uri())) - set(re.findall(r"\w+", shown_uri()))
    text = text.replace(tracking_uri(), shown_uri())
    return re.sub(r"\w+", lambda word: "***" if word[0] in private else word[0], text)
