import subprocess
import sys

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import mnistlab
from mnistlab.config.compose import compose
from mnistlab.config.flags import Request
from mnistlab.config.groups import options
from mnistlab.errors import InputError


def config(model="cnn", *overrides, dataset="mnist", config_dir=None, **flags):
    return compose(Request(model, dataset, overrides, flags, config_dir)).config


def test_each_flag_is_one_key(cli):
    flags = "-m 3 -b 7 -l 0.5 -H 9 -p bfloat16 -i 1 -g -v 1 --name first --tag course=ml device=cuda"
    keys = (
        "trainer.max_epochs=3 trainer.batch_size=7 optimizer.lr=0.5 model.hidden_size=9 precision=bfloat16 "
        "device=cuda device.id=1 trainer.graph=false run.verbosity=1 run.name=first +run.tags.course=ml"
    )
    by_flags = yaml.safe_load(cli("config", "mlp", "mnist", *flags.split()).stdout)
    assert by_flags == cli.json("config", "mlp", "mnist", *keys.split())
    assert by_flags["trainer"]["batch_size"] == 7
    assert by_flags["run"]["tags"] == {"course": "ml"}


def test_groups_then_experiment_then_the_command_line():
    assert config("cnn", "optimizer=adam").optimizer.lr == 0.001
    assert config("cnn", "experiment=singa_cnn").optimizer.lr == 0.005
    assert config("cnn", "experiment=singa_cnn", "optimizer.lr=0.2").optimizer.lr == 0.2
    assert config("cnn", "experiment=singa_cnn", learning_rate=0.3).optimizer.lr == 0.3
    assert config(None, "experiment=singa_mlp", dataset=None).model.name == "mlp"


def test_an_experiment_keeps_only_what_fits_another_choice():
    chosen = config("mlp", "experiment=best", "optimizer=sgd", "optimizer.momentum=0.5", dataset="mnist-mini")
    assert chosen.optimizer.lr == 0.01
    assert chosen.optimizer.momentum == 0.5
    assert "filters" not in chosen.model.model_extra
    assert chosen.schedule.name == "one_cycle"
    assert chosen.dataset.source == "mnist-mini"


@pytest.mark.parametrize("experiment", options("experiment"))
def test_every_recipe_trains(train, experiment):
    quick = ("trainer.max_steps=2", "trainer.batch_size=8")
    assert train(None, f"experiment={experiment}", *quick).guarantee == "portable"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("cnnn mnist", "Did you mean 'cnn'?"),
        ("cnn mnsit", "Did you mean 'mnist'?"),
        ("cnn mnist optimizer=adma", "Did you mean 'adam'?"),
        ("cnn mnist trainer.max_step=3", "Did you mean 'trainer.max_steps'?"),
        ("cnn mnist sed=3", "Did you mean 'seed'?"),
        ("cnn mnist -b 0", "trainer.batch_size=0: should be greater than or equal to 1"),
        ("cnn mnist -l -0.1", "optimizer.lr=-0.1: should be greater than 0"),
        ("mlp mnist -H 0", "error: model.hidden_size (-H) must be at least 1"),
        ("cnn mnist -l nan", "optimizer.lr=nan"),
        ("cnn mnist -b 8 trainer.batch_size=16", "trainer.batch_size is given twice"),
        ("cnn mnist model=mlp", "model is given twice"),
        ("cnn mnist seed=1,2", "several values"),
        ("cnn mnist seed", "not an override"),
        ("cnn mnist +trainer.speed=3", "trainer.speed is not a known key"),
        ("cnn mnist -p float16 numerics=portable", "needs float32 on the CPU"),
        ("cnn mnist -i 1", "needs device=cuda"),
        ("cnn mnist device=cuda -i 99", "GPU 99 is missing"),
        ("resnet18 mnist -H 5", "does not have"),
        ("cnn mnist --config-dir nowhere", "not a folder"),
        ("cnn", "no dataset was given"),
    ],
)
def test_bad_usage_is_refused_before_any_work(cli, words, message):
    assert message in cli("train", *words.split(), status=2).stderr
    assert not list(cli.folder.iterdir())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("lr=1", "Did you mean 'optimizer.lr'"),
        ("epochs=1", "Did you mean 'trainer.max_epochs'"),
        ("name=x", "Did you mean 'run.name'"),
        ("optimizer.betas=1", "Here optimizer has name, lr, momentum"),
        ("zzz=1", "mnistlab config"),
        ("run.name='a\udcff'", "not text in this locale"),
        ("+run.tags={a/b:1}", "the tag 'a/b' needs another key"),
    ],
)
def test_a_wrong_override_gets_the_next_step(override, message):
    with pytest.raises(InputError, match=message):
        config("cnn", override)


def test_a_value_in_any_script_needs_no_quotes():
    assert config("cnn", "dataset.image_root=数据 (1)/é").dataset.image_root == "数据 (1)/é"


def test_a_flag_may_repeat_an_override():
    assert config("cnn", "trainer.batch_size=8", batch_size=8).trainer.batch_size == 8


@given(st.text(min_size=1, max_size=12, alphabet="a$\\{}'\"[]:=, 雪"))
def test_names_and_paths_stay_text(text):
    composed = config(dataset=f"./{text}", name=text)
    assert composed.run.name == text
    assert composed.dataset.source == f"./{text}"


@given(st.text(max_size=20, alphabet="sedlr.=+~${}[]:,'01 "))
def test_any_override_is_taken_or_refused_clearly(text):
    try:
        assert config("cnn", text).model.name == "cnn"
    except InputError as error:
        assert str(error)


def test_environment_values_are_used_and_not_stored(monkeypatch):
    monkeypatch.setenv("HIDDEN_SEED", "4711")
    composed = compose(Request("cnn", "mnist", ["seed=${oc.env:HIDDEN_SEED}", "dataset.split_seed=${seed}"]))
    assert composed.config.seed == composed.config.dataset.split_seed == 4711
    assert "4711" not in repr(composed.stored)


def test_one_setting_is_stored_one_way():
    forms = [compose(Request("cnn", "mnist", [f"optimizer.lr={lr}"])).stored for lr in ("1", "1.0", "'1'")]
    assert len(set(map(repr, forms))) == 1


def test_a_users_own_groups(tmp_path):
    (tmp_path / "experiment").mkdir()
    file = tmp_path / "experiment" / "mine.yaml"
    file.write_bytes("\ufeff# @package _global_\r\nseed: 5\r\n".encode())
    assert config("cnn", "experiment=mine", config_dir=tmp_path).seed == 5
    file.write_text("seed: 6\n")  # the header is easy to forget
    assert config("cnn", "experiment=mine", config_dir=tmp_path).seed == 6
    file.with_name("other.yml").touch()
    with pytest.raises(InputError, match=r"Rename it to other\.yaml"):
        config("cnn", "experiment=other", config_dir=tmp_path)
    file.write_text("seed: [5\n")
    with pytest.raises(InputError, match=r"mine\.yaml"):
        config("cnn", "experiment=mine", config_dir=tmp_path)


def test_version_help_and_completion_load_nothing_heavy(cli):
    assert cli("--version").stdout == f"mnistlab {mnistlab.__version__}\n"
    words = {"_MNISTLAB_COMPLETE": "complete_bash", "COMP_WORDS": "mnistlab train res", "COMP_CWORD": "2"}
    assert "resnet18" in cli(env=words).stdout.split()
    for command in (["--help"], ["runs"], ["config", "cnn", "mnist"]):
        run = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "mnistlab", *command],
            capture_output=True,
            text=True,
            check=True,
        )
        imported = {line.split("|")[-1].strip() for line in run.stderr.splitlines()}
        assert "typer" in imported
        assert not imported & {"torch", "numba", "mlflow", "numpy", "requests"}
        assert command == ["config", "cnn", "mnist"] or "mnistlab.config.schema" not in imported
        assert command != ["--help"] or "pydantic" not in imported  # typer loads it to convert options
