"""The HTML pages in a real Chromium. `.ci/checks/pages` runs this; it needs playwright."""

import json
import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from placements import Layout, Partial, ProcessMesh, Shard, parse_layout
from planner import plan_reshard
from planner.cli import run

HOSTILE = "</title></script><img src=x onerror=window.ran=1>&amp;'\""
SHOTS = os.environ.get("RESHARD_TEST_SCREENSHOTS")


@pytest.fixture(scope="module")
def browser():
    quiet = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]
    path = shutil.which("chromium")
    assert path, "these tests need chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=quiet)


@pytest.fixture
def opened(browser, tmp_path, request):
    """Run a command with --html and open the page, which must need nothing else to work."""
    page, faults = browser.new_page(viewport={"width": 1240, "height": 900}), []
    path = tmp_path / "page.html"
    page.on("pageerror", faults.append)
    page.on("request", lambda asked: asked.url == path.as_uri() or faults.append(asked.url))

    def open_page(*arguments):
        assert run([*map(str, arguments), "--html", str(path)]) == 0
        assert path.stat().st_size < 2_000_000
        page.goto(path.as_uri())
        return page

    yield open_page
    if SHOTS:
        page.screenshot(path=Path(SHOTS) / f"{request.node.name}.png", full_page=True)
    assert not faults
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth && !window.ran")
    page.close()


def plan(mesh, src, dst, *more):
    return "plan", "--mesh", mesh, "--shape", "4096,4096", "--src", src, "--dst", dst, *more


def captions(page):
    return [text.split(" on ")[0] for text in page.locator("figcaption:visible").all_inner_texts()]


def test_stepping_through_a_plan(opened):
    page = opened(*plan("x=2,y=4", "S0,P", "[None, (y, x)]"))
    assert captions(page) == ["source S(0),P(sum)", "after step 1 S(0),S(1)"]
    assert "[0-3] [4-7]" in page.locator("p[data-step]:visible").inner_text()
    assert page.locator("tr").all_inner_texts()[3].split()[-3:] == ["80", "MiB", "2.9x"]
    page.get_by_role("button", name="2. all_to_all").click()
    assert captions(page) == ["after step 1 S(0),S(1)", "after step 2 [None, (y, x)]"]
    tips = page.locator("div[data-step]:visible title").all_text_contents()
    expected = [f"{rank} to {rank ^ 4}: 4 MiB" for rank in range(8)]
    assert [tip for tip in tips if not tip.endswith(" 0 B")] == expected
    page.keyboard.press("ArrowLeft")
    assert captions(page)[0].startswith("source")


@pytest.mark.parametrize(
    "problem",
    [
        ("x=32,y=32", "S0,S0", "S1,R"),
        ("x=16,y=8,z=8", "S0,S1,P", "S1,R,S0"),
        ("x=1024", "S0", "S1"),
    ],
    ids=["strided", "three-steps", "all-to-all"],
)
def test_a_thousand_ranks(opened, problem):
    page = opened(*plan(*problem, "--ops", "regular"))
    assert page.locator("svg:visible").count() == 3


def test_axis_names_stay_text(opened):
    mesh = ProcessMesh.from_shape({HOSTILE: 2, "y": 2})
    page = opened(*plan(mesh, "S0,P", "[None, (1, 0)]"))
    page.keyboard.press("ArrowRight")
    assert HOSTILE in page.inner_text("body") and page.locator("img").count() == 0


def test_notebook_forms(browser):
    mesh = ProcessMesh.from_shape({HOSTILE: 2, "y": 2})
    src = Layout(mesh, [Shard(0), Partial()], shape=(7, 6))
    page = browser.new_page()
    page.set_content(src._repr_html_())
    assert page.locator("text").all_text_contents() == ["sum(0|1)", "sum(2|3)"]
    page.set_content(
        plan_reshard(src, parse_layout("S0,S1", mesh=mesh, shape=(7, 6)))._repr_html_()
    )
    assert page.locator("svg:visible").count() == 3 and page.locator("img, script").count() == 0


@pytest.mark.parametrize("ranks", [8, 1024])
def test_a_model(opened, tmp_path, ranks):
    shapes = {f"layers.{i}.weight": [4096, 1024 + i] for i in range(40)} | {HOSTILE: [65536, 1024]}
    files = {
        "model.json": {name: {"shape": shape, "dtype": "bf16"} for name, shape in shapes.items()},
        "a.json": {"mesh": f"x={ranks // 4}", "tensors": {"*": "S(0)"}},
        "b.json": {"mesh": f"x=2,y={ranks // 2}", "tensors": {"*": "R,S(1)"}},
    }
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    model, src, dst = (tmp_path / name for name in files)
    page = opened("model", model, "--src", src, "--dst", dst)
    assert page.locator("svg rect").count() == 2 * ranks and page.locator("img").count() == 0
    assert page.locator("table").last.locator("td").first.inner_text() == HOSTILE
