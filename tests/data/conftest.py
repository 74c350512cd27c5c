import pytest

from mnistlab.data.load import load_dataset
from mnistlab.errors import InputError


@pytest.fixture(autouse=True)
def own_cache(offline, tmp_path_factory, monkeypatch):
    """Each test starts with an empty cache and an empty temporary folder."""
    temporary = tmp_path_factory.mktemp("temporary")
    monkeypatch.setenv("MNISTLAB_CACHE", str(temporary / "cache"))
    monkeypatch.setenv("TMPDIR", str(temporary))
    monkeypatch.setattr("tempfile.tempdir", None)
    return temporary / "cache"


@pytest.fixture
def load():
    return lambda source, **options: load_dataset(str(source), **options)


@pytest.fixture
def refusal(load):
    """The message with which a source is refused. Each has a cause, and a next step on a later line."""

    def message(source, **options):
        with pytest.raises(InputError) as caught:
            load(source, **options)
        assert "\n" in str(caught.value)
        return str(caught.value)

    return message
