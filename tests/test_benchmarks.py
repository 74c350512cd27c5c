import inspect

import typer

import mnistlab
from benchmarks.interface import JOBS
from mnistlab.cli import app


def commands(group, path=()):
    for name, command in group.commands.items():
        yield from commands(command, (*path, name)) if hasattr(command, "commands") else [(*path, name)]


def test_every_command_is_timed():
    timed = [tuple(job.command.split()) for job in JOBS.values() if job.command]
    for words in commands(typer.main.get_command(app)):
        assert any(each[: len(words)] == words for each in timed), words


def test_every_public_function_is_timed():
    public = {name: getattr(mnistlab, name) for name in dir(mnistlab)}
    errors = {name for name, each in public.items() if inspect.isclass(each) and issubclass(each, Exception)}
    assert {job.function for job in JOBS.values()} >= public.keys() - errors - {"__version__"}
