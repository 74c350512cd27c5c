import re
from base64 import b64decode
from html import unescape
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torch import nn

import mnistlab
from mnistlab import InputError
from mnistlab.data.load import load_dataset
from mnistlab.records.folder import RunFolder
from mnistlab.report.graph import trace
from mnistlab.report.page import render
from tests.runs import UNTRACKED

HOSTILE = "<img src=x onerror=f()> $\\nosuch{$ 数字"


def test_the_page_holds_the_whole_run(cli, finished, original):
    written = cli.json("report", "latest", "-o", "page.html")
    page = Path(written["path"]).read_text(encoding="utf-8")
    assert page == Path("page.html").read_text(encoding="utf-8") == render([RunFolder(finished)])
    assert [Image.open(chart).format for chart in written["charts"]] == ["PNG", "PNG"]
    assert [Path(chart).name for chart in written["charts"]] == ["loss.png", "accuracy.png"]
    for text in (original.fingerprint, f"verify-repro --run {original.run_id}", "any CPU", "optimizer.lr"):
        assert text in page
    assert "79,510 parameters" in page and "<code>784</code>" in page
    assert page.count("<polyline") == 4 * 4
    assert all(link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="([^"]*)', page))

    cells = re.findall(r'<td class="\w*" style="background[^>]*>(\d*)<', page)
    assert [int(cell or 0) for cell in cells] == np.ravel(mnistlab.evaluate().confusion).tolist()
    test = load_dataset("mnist-mini").test
    mistakes = re.findall(
        r'image (\d+)" src="[^,]*,([^"]*)">\s*<figcaption><bdi>(\d).*?(\d).*?(\d+)&nbsp', page
    )
    assert len(mistakes) == 24
    for row, png, true, predicted, _ in mistakes:
        assert np.array_equal(Image.open(BytesIO(b64decode(png))), test.images[int(row), ..., 0])
        assert int(true) == test.labels[int(row)] != int(predicted)
    confidences = [int(mistake[-1]) for mistake in mistakes]
    assert confidences == sorted(confidences, reverse=True)


def test_several_runs_are_overlaid_with_their_differences(finished):
    other = mnistlab.train(*UNTRACKED, learning_rate=0.125, name=HOSTILE)
    written = mnistlab.report(finished.name, other.run_id)
    page = written.path.read_text(encoding="utf-8")
    differences = page.partition("Config differences")[2].partition("</section>")[0]
    assert re.findall(r"<tr><th>([^<]+)", differences) == ["optimizer.lr"]
    assert HOSTILE not in page and HOSTILE in unescape(page)
    colours = {colour[:3] for _, colour in Image.open(written.charts[0]).getcolors(1 << 20)}
    assert {(0x25, 0x63, 0xEB), (0xEA, 0x58, 0x0C)} <= colours


@pytest.mark.parametrize("classes", [2, 25])
def test_own_data_stays_private_and_may_be_gone(cli, caplog, classes):
    noise = np.random.default_rng(0).integers(0, 256, (classes, 10, 8, 8, 3), np.uint8)
    for label, images in enumerate(noise):
        (folder := cli.folder / "photos" / f"{HOSTILE} {label}").mkdir(parents=True)
        for i, image in enumerate(images):
            Image.fromarray(image).save(folder / f"{i}.png")
    run = RunFolder(mnistlab.train("mlp", cli.folder / "photos", "run.track=false").run_dir)
    page = render([run], pictures=False)
    assert HOSTILE not in page and HOSTILE in unescape(page)
    assert "Confusion matrix" in page and "<figure>" not in page and str(cli.folder) not in page
    (cli.folder / "photos").rename("elsewhere")
    page = render([run])
    assert "No confusion matrix" in page and "Linear" in page and str(cli.folder) not in page
    assert "leaves out the predictions" in caplog.text


def test_an_unfinished_run_has_a_page_too(cli):
    with pytest.raises(mnistlab.MnistlabError):
        mnistlab.train(*UNTRACKED, learning_rate=1e30)
    assert "<b>failed</b>" in mnistlab.report().path.read_text(encoding="utf-8")


@pytest.mark.parametrize("output", ["receipt.json", "missing/page.html"])
def test_a_bad_output_is_refused(finished, output):
    with pytest.raises(InputError, match=r"Name an \.html file"):
        mnistlab.report(output=output)


def test_the_graph_follows_functions_and_skip_connections():
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(3, 3, 1)

        def forward(self, x):
            return (self.conv(x).relu() + x).flatten(1)

    assert [(n.operation, n.shape, n.parameters, n.inputs) for n in trace(Residual(), 3, [4, 5])] == [
        ("input", (3, 4, 5), 0, []),
        ("Conv2d", (3, 4, 5), 12, [0]),
        ("relu", (3, 4, 5), 0, [1]),
        ("add", (3, 4, 5), 0, [0, 2]),
        ("flatten", (60,), 0, [3]),
    ]
