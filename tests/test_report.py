"""The report, in a real browser."""

import pandas as pd
import pytest
from helpers import TINY, browser_page

import proteinkappa as pk

pytestmark = pytest.mark.report(figures=True)

NAMES = {"nucleus": "<script>alert(1)</script>", "cytosol": "=1+1", "membrane": r"$\nocommand$", "vesicles": "細胞"}


@pytest.fixture
def markup_run(own_cells, tmp_path):
    frame = pd.read_csv(own_cells / "train.csv")
    for file in list((own_cells / "train").iterdir()):
        file.rename(file.with_name("=<b>" + file.name))
    cells = ["|".join(NAMES.get(name, name) for name in cell.split()) for cell in frame.Target]
    return pk.train(
        own_cells, tmp_path / "run", table=frame.assign(Id="=<b>" + frame.Id, Target=cells), epochs=1, **TINY
    )


def test_reports_are_self_contained_and_escape_user_text(markup_run, eyes_run):
    with browser_page() as page:
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        for run, image_count in [(eyes_run, 7), (markup_run, 8)]:
            page.goto((run.path / "report.html").as_uri())
            assert f"{run.score.value:.3f}" in page.inner_text(".score")
            assert page.evaluate("[...document.images].map(image => image.naturalWidth > 100)") == [True] * image_count
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert page.locator("script").count() == 0
        assert all(name in page.inner_text("table.numbers") for name in NAMES.values())
    assert all(url.endswith("report.html") or url.startswith("data:") for url in requests)

    for name in ("oof.csv", "label-issues.csv", "metrics-by-class.csv"):
        cells = pd.read_csv(markup_run.path / name, dtype=str, header=None, na_filter=False)
        assert not cells.map(lambda cell: cell.startswith("=")).any(axis=None)
