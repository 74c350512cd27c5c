"""Opening an ONNX file on the first device that can run it."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from mnistlab.errors import InputError, unknown
from mnistlab.inference import require_extra

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

log = logging.getLogger(__name__)


def open_model(path: Path, devices: Sequence[str], threads: int | None) -> tuple[InferenceSession, str]:
    """The session, and which of `devices` it runs on."""
    require_extra("onnxruntime")
    import onnxruntime

    if not path.is_file():
        raise InputError(f"there is no model file {path}\nMake one with: mnistlab export RUN -o {path.name}")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    options.log_severity_level = 4  # failures arrive as exceptions
    # Idle threads would otherwise spin between requests, on cores that the caller needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")

    available, refusals = onnxruntime.get_available_providers(), []
    for device, (provider, settings) in [(device, _provider(device)) for device in devices]:
        if provider not in available:
            refusals.append(f"{device}: not in this build of ONNX Runtime")
            continue
        try:
            session = onnxruntime.InferenceSession(path, options, [(provider, settings)], enable_fallback=0)
        except Exception as error:  # ONNX Runtime's errors have no common base
            refusals.append(f"{device}: {error}")
            continue
        if provider in session.get_providers():
            if refusals:
                log.info("running on %s (%s)", device, "; ".join(refusals))
            return session, device
        refusals.append(f"{device}: its libraries could not be loaded")
    advice = "Export the model again" if "cpu" in devices else "Add cpu to the devices"
    raise InputError("\n  ".join([f"{path} cannot be run", *refusals]) + f"\n{advice}")


def _provider(device: str) -> tuple[str, dict[str, str]]:
    """`cuda:1` is CUDAExecutionProvider on the second GPU."""
    import onnxruntime

    providers = {_short(provider): provider for provider in onnxruntime.get_all_providers()}
    name, _, number = device.partition(":")
    if _short(name) not in providers:
        raise unknown("device", name, providers)
    return providers[_short(name)], {"device_id": number} if number else {}


def _short(provider: str) -> str:
    return provider.lower().removesuffix("executionprovider")
