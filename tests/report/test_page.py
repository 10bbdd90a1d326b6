import json
import shutil
from pathlib import Path

import pytest

from longstraw import UserError, write_report

HOSTILE = "</pre><script>alert(1)</script><img src=missing.png>\x1b[31m $x^$ {{ 7 * 7 }}\ud800"


@pytest.fixture
def runs(train):
    train(output_dir="a", num_steps=3, beta=0.1, eval_data="rows.jsonl", name=HOSTILE[:-1], description=HOSTILE[:-1])
    train(output_dir="b", num_steps=1)
    with Path("a/samples.jsonl").open("a") as file:
        file.write(json.dumps({"step": 3, "row": 0, "completion": HOSTILE, "reward": 99}) + '\n{"step": 4, "ro')
    return ["a", "b"]


@pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium")
def test_a_browser_shows_it_with_no_error_and_no_network(runs):
    from playwright.sync_api import sync_playwright

    address, problems, requests = write_report(runs).as_uri(), [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_context(offline=True).new_page()
        for event in ("console", "pageerror", "dialog", "requestfailed"):
            page.on(event, lambda problem: problems.append(problem))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address)
        assert not problems and requests == [address]
        assert page.locator("script, img").count() == 0
        assert page.locator("pre").first.inner_text() == HOSTILE.replace("\x1b", "\\x1b").replace("\ud800", "\\ud800")
        assert page.locator("figure svg").count() == 12
        reward = page.locator("figure").first
        assert reward.locator("svg").bounding_box()["width"] > 300
        assert all(colour in reward.inner_html() for colour in ("#0072b2", "#d55e00"))
        assert all(word in page.inner_text("body") for word in ("lost work", "goodput", "num_steps", "Worst", "budget"))
        browser.close()


def test_it_replaces_only_a_report_and_copes_with_no_steps(runs):
    Path("b/metrics.jsonl").unlink()
    assert write_report("b") == write_report("b") == Path("b/report.html").absolute()
    assert "<script" not in write_report("a").read_text()
    with pytest.raises(UserError, match="is not a report"):
        write_report(runs, "rows.jsonl")
    with pytest.raises(UserError, match="holds no run"):
        write_report("nowhere")


@pytest.mark.parametrize(
    ("metrics", "shown", "hidden"),
    [
        ({"loss": 0.0, "reward": 1.0}, "Held-out reward", "Held-out loss"),
        ({"loss": 0.0, "reward": None, "completions/mean_length": 3}, "Response length", "Held-out loss"),
        ({"loss": 2.0}, "Held-out loss", "Held-out reward"),
    ],
    ids=["rewards", "unscored responses", "losses alone"],
)
def test_the_charts_follow_what_the_log_holds(metrics, shown, hidden):
    shutil.copytree(Path(__file__).parents[1] / "formats/version-1/run", "run")
    Path("run/evals.jsonl").unlink()
    Path("run/metrics.jsonl").write_text(json.dumps({"step": 1, **metrics}) + "\n")
    page = write_report("run").read_text()
    assert shown in page and hidden not in page
