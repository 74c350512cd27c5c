"""No credential reaches a receipt, a bundle or MLflow."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import mnistlab
from mnistlab.credentials import Redactor
from tests.conftest import Cli
from tests.scripts.conftest import MANUAL_STEP, create_files

# Made up, and assembled here so that no scanner takes this file for a leak.
GITHUB_TOKEN, HUB_TOKEN = "ghp" + "_SECRET" + "a1" * 15, "hf" + "_SECRET" + "b" * 28
FILES = {
    "secrets.yaml": "service: SECRET_IN_YAML\napi_key: SECRET_IN_YAML_2\n",
    ".credentials/kaggle.json": '{"username": "someone", "key": "SECRET_IN_JSON"}',
    ".env": "DATABASE=SECRET_IN_DOTENV\n",
    "config.yaml": "scale: 3\nwandb:\n  api_key: SECRET_IN_CONFIG\n",
    "notes.txt": f"pushed with {GITHUB_TOKEN}\n",
}
SCRIPT = f"""
import os, sys, yaml
FALLBACK = "{HUB_TOKEN}"
texts = [open(name).read() for name in {[*FILES]}]
print(os.environ["SERVICE_TOKEN"], sys.argv, *yaml.safe_load(texts[0]).values(), FALLBACK)
os.path.exists(sys.argv[2])
model.weight.data *= yaml.safe_load(texts[3])["scale"] * int(sys.argv[-1])
step()
"""


@pytest.fixture(scope="module")
def recorded(tmp_path_factory, offline):
    create_files(directory := tmp_path_factory.mktemp("credentials"), FILES | {"s.py": MANUAL_STEP + SCRIPT})
    arguments = "--hf-token", "SECRET_IN_ARGUMENT", "db.password=SECRET_IN_OVERRIDE", "--max-tokens", "2"
    cli = Cli(directory)
    return cli, cli.run_json("s.py", *arguments, env={"SERVICE_TOKEN": "SECRET_IN_VARIABLE"})


def list_leaks(directory, pattern):
    return [
        path.name for path in directory.glob(pattern) if path.is_file() and b"SECRET" in path.read_bytes()
    ]


def test_run_directory_and_mlflow_have_no_credential(recorded):
    cli, run = recorded
    assert run["redacted"] == [
        *("--hf-token", "db.password", "SERVICE_TOKEN"),
        *(".credentials/kaggle.json", ".env", "config.yaml", "secrets.yaml", "output.txt"),
    ]
    assert list_leaks(Path(run["run_dir"]), "**/*") == ["s.py"]  # the copy that a replay in place runs
    assert {"output.txt", "s.py"} <= {path.name for path in cli.folder.glob("mlruns/**/*")}
    assert list_leaks(cli.folder, "mlruns/**/*") == list_leaks(cli.folder, "mlflow.db*") == []


def test_bundle_has_no_credential_and_is_reproduced(recorded, tmp_path):
    cli, _ = recorded
    output = cli("bundle", "latest", "--with-data", "--anonymous", "-o", tmp_path / "run.zip").stdout
    assert all(f"  {name}\n" in output for name in FILES)
    assert "secrets.yaml, s.py, notes.txt\n" in output
    zipfile.ZipFile(tmp_path / "run.zip").extractall(tmp_path / "unpacked")
    assert list_leaks(tmp_path / "unpacked", "**/*") == []
    assert Cli(tmp_path).json("verify-repro", "--run", "run.zip", "--trust-code")["verdict"] == "reproduced"


def test_bundle_of_a_run_from_0_3_0_has_no_credential(cli):
    directory = cli.folder / "runs" / "old"
    shutil.unpack_archive(Path(__file__).parents[1] / "released" / "0.3.0" / "script.zip", directory)
    summary = {"format": 1, "id": "old", "model": "train.py", "dataset": "", "status": "finished"}
    (directory / "run.json").write_text(json.dumps(summary))
    receipt = json.loads((directory / "receipt.json").read_text())
    receipt["config"]["script"]["args"] += ["--api-key", "SECRET_IN_ARGUMENT"]
    (directory / "receipt.json").write_text(json.dumps(receipt))
    assert mnistlab.bundle("old", "run.zip", trust_code=True).redacted == ["--api-key"]
    archive = zipfile.ZipFile("run.zip")
    assert not any(b"SECRET" in archive.read(name) for name in archive.namelist())


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("--token abc", "--token REDACTED"),
        ("--wandb-api-key=abc", "--wandb-api-key=REDACTED"),
        ("+logger.comet.apiKey=abc", "+logger.comet.apiKey=REDACTED"),
        ("--password 12345678", "--password REDACTED"),
        (f"--key {'0a' * 20}", "--key REDACTED"),
        (f"--model {HUB_TOKEN}", "--model REDACTED"),
        ("--uri postgresql://me:hunter2@localhost/runs", "--uri postgresql://me:REDACTED@localhost/runs"),
        (
            "https://localhost/data?access_token=abcdefgh&v=2",
            "https://localhost/data?access_token=REDACTED&v=2",
        ),
    ],
)
def test_credential_in_arguments_is_redacted(argument, expected):
    assert Redactor().redact_arguments(argument.split()) == expected.split()


@pytest.mark.parametrize(
    "argument",
    [
        "--tokenizer bert-base-uncased --max-tokens 512 --pad-token PAD --eos_token=</s>",
        "--use-auth-token --epochs 3 --sort-key validation_top1_accuracy --key label",
        f"--revision {'0a' * 20} --credentials ~/.config/account.json api_key=${{oc.env:KEY}}",
    ],
)
def test_ordinary_arguments_are_kept(argument):
    assert Redactor().redact_arguments(argument.split()) == argument.split()


def test_code_keeps_everything_but_literal_credentials():
    code = 'token = tokenizer(text)\neos_token = "the end"\nlogin(token=os.environ["HF_TOKEN"])\nkey = "x"\n'
    secret = (
        'API_KEY = "{0}"\nparser.add_argument("--password", default="{0}")\nos.environ["X_TOKEN"] = "{0}"\n'
    )
    redacted = Redactor().redact_file("a.py", (code + secret.format("abc")).encode())
    assert redacted.decode() == code + secret.format("REDACTED")


@given(
    st.sampled_from(
        ["secrets.yaml", ".env", "token.txt", "credentials.json", "secrets.toml", ".netrc", "a.yaml"]
    ),
    st.sampled_from(["api_key: {}", "API_KEY={}", '{{"a": {{"api_key": "{}"}}}}', "[a]\napi_key = '{}'"]),
    st.text("abcXYZ019_-/+", min_size=4).map("SECRET".__add__),
    st.sampled_from(["\n", "\r\n"]),
)
def test_redacting_a_file_is_complete_and_idempotent(name, template, credential, newline):
    redacted = Redactor().redact_file(name, (template.format(credential) + newline).encode())
    assert b"SECRET" not in redacted
    assert Redactor().redact_file(name, redacted) == redacted


def test_prose_is_kept_and_utf_16_is_redacted():
    prose = b"Keep this secret: never tell. The password: swordfish\nhttp://localhost/a_long_path/of_an_image_1.png\n"
    assert Redactor().redact_file("corpus.txt", prose) == prose
    template = "lr: 0.1\r\npassword: {}\r\nrun: train.sh --token {}\r\n"
    redacted = Redactor().redact_file("a.yaml", template.format("$a&b;c", "abc123").encode("utf-16"))
    assert redacted.decode("utf-16") == template.format("REDACTED", "REDACTED")


@pytest.mark.extended
def test_file_that_only_looks_secret_can_be_kept(cli, script):
    script("model.weight.data *= len(open('token.txt').read())\nstep()")
    Path("token.txt").write_text("the\nof\n")
    cli.run_json("--no-track", "s.py")
    assert "does not repeat the first step" in mnistlab.bundle("latest", "run.zip").warnings[0]
    bundle = mnistlab.bundle("latest", "run.zip", keep_credentials=True)
    assert (bundle.warnings, bundle.redacted) == ([], [])
