"""timm's pretrained models, pinned by revision and digest.

A stranger's receipt may name one, so only names in timm's registry are taken, and only safetensors read.
"""

import hashlib
import re
from contextlib import suppress
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mnistlab.errors import InputError, unknown

if TYPE_CHECKING:
    from torch import nn

PREFIX, TARGET, FILE = "timm/", f"{__name__}.timm_model", "model.safetensors"


def _timm() -> Any:
    try:
        import timm
    except ImportError as error:
        raise InputError(
            f"timm's models need timm: {error}\nInstall mnistlab with its extra: .[timm]"
        ) from None
    return timm


def _registered(name: str) -> Any:
    """timm's own description of those weights."""
    timm = _timm()
    known = timm.list_pretrained()
    if name not in known and name not in {each.partition(".")[0] for each in known}:
        raise unknown("timm model", name, get_close_matches(name, known, n=5, cutoff=0.3))
    card = timm.get_pretrained_cfg(name)
    if not card.hf_hub_id or card.hf_hub_filename:
        raise InputError(f"timm does not keep the weights of {name} as {FILE}\nChoose other weights")
    return card


def _fetched(name: str, revision: str | None) -> tuple[Path, str]:
    """The file, in the Hub's cache, and its digest."""
    repository = _registered(name).hf_hub_id
    from huggingface_hub import hf_hub_download

    try:
        path = Path(hf_hub_download(repository, FILE, revision=revision))
    except Exception as error:  # the Hub's client has errors of many families
        at = f" at revision {revision:.12}" if revision else ""
        cause = (str(error).strip() or repr(error)).splitlines()[0]
        raise InputError(
            f"the pretrained weights of {repository}{at} are unreachable: {cause:.200}\n"
            "They come from huggingface.co, or from its cache in HF_HOME"
        ) from None
    with path.open("rb") as file:
        return path, hashlib.file_digest(file, "sha256").hexdigest()


@cache
def pinned(name: str, revision: str | None) -> tuple[dict[str, str], Any]:
    """The keys by which a config names these very weights, and timm's description of them."""
    path, digest = _fetched(name, revision)
    card = _registered(name)
    full_name = ".".join(filter(None, [name.partition(".")[0], card.tag]))
    return {"_target_": TARGET, "pretrained": full_name, "revision": path.parent.name, "digest": digest}, card


def timm_model(
    pretrained: str,
    revision: str,
    digest: str,
    in_channels: int,
    num_classes: int,
    image_size: tuple[int, int],
    drop_rate: float | None = None,
    drop_path_rate: float | None = None,
) -> nn.Module:
    """With a new head, unless the classes are as many as it had."""
    import torch

    card = _registered(pretrained)
    if not re.fullmatch("[0-9a-f]{40}", str(revision)):
        raise InputError(f"model.revision must be a commit's 40 digits, not {revision!r:.60}")
    options: dict[str, Any] = {"in_chans": in_channels, "num_classes": num_classes}
    options |= {"drop_rate": drop_rate, "drop_path_rate": drop_path_rate}
    if card.fixed_input_size and tuple(image_size) != card.input_size[1:]:
        options["img_size"] = tuple(image_size)
    with torch.device("meta"), suppress(NotImplementedError, RuntimeError):
        _timm().create_model(pretrained, **options)  # so that a limit on parameters acts before the download
    path, found = _fetched(pretrained, revision)
    if found != digest:
        raise InputError(
            f"the pretrained weights of {pretrained} have changed: "
            f"their digest is {found:.12}, not {digest!s:.12}\n"
            f"Remove {path.resolve()} to fetch them again"
        )
    source = {"file": str(path), "source": "", "custom_load": False}
    return _timm().create_model(pretrained, pretrained=True, pretrained_cfg_overlay=source, **options)
