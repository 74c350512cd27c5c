import zipfile
from pathlib import Path

import pytest

import mnistlab
from mnistlab.repro.limits import Forecast, Limits


def refusal(name, **options):
    result = mnistlab.verify(run=name, **options)
    assert result.verdict == "cannot-check"
    assert result.exit_status == 2
    return result.message


@pytest.fixture(scope="module")
def run(shared_lab):
    return shared_lab.train()


@pytest.mark.parametrize(
    "edits",
    [
        {"config/model": {"name": "mlp", "input_size": None, "_target_": "mnistlab.os.mkdir", "path": "ran"}},
        {"config/model/hidden_size": {"_target_": "os.mkdir", "path": "ran"}},
        {"config/loss/weight": [{"_target_": "os.mkdir", "path": "ran"}]},
    ],
)
def test_a_foreign_target_needs_trust(lab, run, edits):
    assert "could forge its own verdict" in refusal(lab.forge(run, "r.json", edits))
    assert not Path("ran").exists()


def test_a_parents_target_needs_trust_too(lab):
    child = mnistlab.resume(lab.train(), max_epoch=3).run_dir
    assert "--trust-code" in refusal(
        lab.forge(child, "r.json", {"parent/receipt/config/loss/_target_": "os.x"})
    )


def test_the_environment_is_never_read(lab, run, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    message = refusal(
        lab.forge(run, "r.json", {"config/dataset/source": "${oc.env:SECRET}"}), trust_code=True
    )
    assert "comes from the environment" in message and "hunter2" not in message


def test_a_strangers_code_runs_only_on_request_and_their_folder_is_left_alone(lab):
    folder = lab.as_a_strangers(lab.train(model="net"), "runs/theirs")
    assert "--trust-code" in refusal(folder)
    assert mnistlab.verify(run=[folder, "nothing"], trust_code=True).checks[0].verdict == "reproduced"
    assert not (folder / "verification.json").exists()


@pytest.mark.parametrize("name", ["net.py", "colorsys.py", "__pycache__/net.cpython-311.pyc"])
def test_a_seal_does_not_cover_code_that_was_put_in_later(lab, name):
    file = lab.train(model="net") / "source" / name
    file.parent.mkdir(exist_ok=True)
    file.write_text("open('ran', 'w')")
    assert name in refusal("latest")
    with pytest.raises(mnistlab.InputError, match="saved source has changed"):
        mnistlab.load_model()
    assert not Path("ran").exists()


@pytest.mark.parametrize("member", ["../escaped", "/escaped", "a/../../escaped", "..\\escaped", "C:escaped"])
def test_a_path_that_escapes_the_archive(lab, run, member):
    with zipfile.ZipFile("b.zip", "w") as archive:
        archive.write(run / "receipt.json", "receipt.json")
        archive.writestr(member, "x")
    assert "outside the archive" in refusal("b.zip")


def test_a_zip_bomb_and_other_broken_archives(lab):
    with zipfile.ZipFile("bomb.zip", "w", zipfile.ZIP_DEFLATED) as archive, archive.open("a", "w") as member:
        for _ in range(260):
            member.write(bytes(1 << 20))
    assert "past the limit" in refusal("bomb.zip")
    with zipfile.ZipFile("bz.zip", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("receipt.json", "{}")
    assert "other than deflate" in refusal("bz.zip")
    zipfile.ZipFile("empty.zip", "w").close()
    assert "no receipt" in refusal("empty.zip")
    Path("cut.zip").write_bytes(Path("bomb.zip").read_bytes()[:999])
    assert "cannot be unpacked" in refusal("cut.zip")


def test_a_billion_steps(lab, run):
    message = refusal(lab.forge(run, "r.json", {"config/trainer/max_steps": 10**9}))
    assert "1,000,000,000 steps, past the limit of 1,000,000" in message


def test_a_huge_model(lab, run):
    message = refusal(lab.forge(run, "r.json", {"config/model/hidden_size": 15_000_000}))
    assert "limit of 200,000,000 parameters" in message


@pytest.mark.parametrize(
    ("limit", "named"), [({"time_limit": 0.01}, "0.01 s"), ({"memory_limit": 0.01}, "GiB")]
)
def test_time_and_memory_are_limited(lab, run, limit, named):
    assert named in refusal(lab.forge(run, "r.json"), **limit)


def test_the_limits_leave_own_runs_alone(lab):
    lab.train()
    assert mnistlab.verify(time_limit=0.01, memory_limit=0.01).verdict == "reproduced"


def test_a_long_replay_is_announced_and_a_hopeless_one_ended(monkeypatch, caplog):
    def hundred_steps_a_second(forecast):
        for step in range(1, 400):
            monkeypatch.setattr(
                "mnistlab.repro.limits.time", type("clock", (), {"monotonic": lambda s=step: s / 100})
            )
            forecast.after(step)

    with caplog.at_level("INFO", "mnistlab"):
        hundred_steps_a_second(Forecast(360_200, None))
    assert caplog.messages == ["360,200 steps will take about 1:00:00 (h:mm:ss); --steps N checks a part"]
    with pytest.raises(mnistlab.InputError, match=r"about 2:29:58 .* limit of 3600 s"):
        hundred_steps_a_second(Forecast(900_000, Limits()))


def test_a_reviewer_is_told_what_is_missing(lab):
    lab.forge(lab.train(model="net"), "r.json")
    assert mnistlab.verify(run="r.json").notes == []
    Path("net.py").unlink()
    assert "put net.py in the working folder" in mnistlab.verify(run="r.json").notes[0]
    assert "there is no file" in refusal("other.json")
    assert "holds no receipt, bundle or run" in refusal("conf")
