"""Exporting runs to ONNX, and running the exported models."""

from importlib import import_module

from mnistlab.errors import InputError


def require_extra(*packages: str) -> None:
    try:
        for package in packages:
            import_module(package)
    except ModuleNotFoundError as error:
        raise InputError(f"{error.name} is not installed: pip install 'mnistlab[onnx]'") from error
