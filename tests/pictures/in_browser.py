"""The HTML pages in a real Chromium. `.ci/checks/pages` runs this; it needs playwright."""

import itertools
import json
import math
import os
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from placements import Layout, Partial, ProcessMesh, Shard, parse_layout
from planner import plan_reshard
from planner.cli import run
from planner.interop.jax import audit
from planner.pictures.plan import plan_page
from tests import stress
from tests.support import oracle, problems

HOSTILE = "</title></script><img src=x onerror=window.ran=1>&amp;'\""
SHOTS = os.environ.get("RESHARD_TEST_SCREENSHOTS")


@pytest.fixture(scope="module")
def browser():
    quiet = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]
    path = shutil.which("chromium")
    assert path, "these tests need chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=quiet)


# What is wrong with a page as it is shown: text that is cut off or broken, or too faint to read.
FAULTS = """() => {
  const faults = [];
  if (document.documentElement.scrollWidth > innerWidth) faults.push("the page scrolls sideways");
  if (window.ran) faults.push("a name ran as code");
  for (const cell of document.querySelectorAll("td:not(.long, .bars, :first-child)")) {
    const range = document.createRange();
    range.selectNodeContents(cell);
    const lines = new Set([...range.getClientRects()].map(box => Math.round(box.top)));
    if (lines.size > 1) faults.push(`broken across lines: ${cell.textContent}`);
  }
  const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (texts.nextNode()) {
    const node = texts.currentNode, range = document.createRange();
    if (node.parentElement.closest("svg, script, style")) continue;
    // A <wbr> inside a word would make two texts of it.
    const before = node.previousSibling?.nodeName === "WBR" && node.previousSibling.previousSibling;
    if (before && /\\w$/.test(before.textContent) && /^\\w/.test(node.data)) faults.push(node.data);
    const words = /[\\d.]+ [KMGT]iB|\\d+-\\d+|\\d+([.,]\\d+)?(?= )|\\w+/g;
    for (const word of node.data.matchAll(words)) {
      range.setStart(node, word.index);
      range.setEnd(node, word.index + word[0].length);
      const lines = new Set([...range.getClientRects()].map(box => Math.round(box.top)));
      if (lines.size > 1) faults.push(`${word[0]} spans two lines at ${innerWidth} px`);
    }
  }
  for (const svg of document.querySelectorAll("svg"))
    if (!svg.getAttribute("aria-label")) faults.push("a picture has no text");
  const light = colour => colour.match(/\\d+/g).slice(0, 3).reduce((a, b) => +a + +b) > 384;
  const dark = matchMedia("(prefers-color-scheme: dark)").matches;
  if (light(getComputedStyle(document.body).backgroundColor) === dark) faults.push("background");
  if (light(getComputedStyle(document.querySelector("h1")).color) !== dark) faults.push("text");
  return faults;
}"""


@pytest.fixture
def opened(browser, tmp_path, request):
    """Open a page, which must need nothing else to work, and must read well on any screen."""
    page, faults = browser.new_page(viewport={"width": 1240, "height": 900}), []
    path = tmp_path / "page.html"
    page.on("pageerror", faults.append)
    page.on("request", lambda asked: asked.url == path.as_uri() or faults.append(asked.url))

    def open_page(*arguments, address="", html=None):
        if html is None:
            assert run([*map(str, arguments), "--html", str(path)]) == 0
        else:
            path.write_text(html)
        assert path.stat().st_size < 2_000_000
        page.goto(path.as_uri() + address)
        return page

    yield open_page
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    for width, scheme in itertools.product((390, 600, 1024, 1280), ("light", "dark")):
        page.set_viewport_size({"width": width, "height": 900})
        page.emulate_media(color_scheme=scheme)
        if SHOTS and width != 600:
            name = f"{request.node.name}-{width}-{scheme}.png"
            page.screenshot(path=Path(SHOTS) / name, full_page=True)
        faults += page.evaluate(FAULTS)
    assert not faults
    page.close()


def plan(mesh, src, dst, *more):
    return "plan", "--mesh", mesh, "--shape", "4096,4096", "--src", src, "--dst", dst, *more


def captions(page):
    return [text.split(" on ")[0] for text in page.locator("figcaption:visible").all_inner_texts()]


def test_stepping_through_a_plan(opened):
    page = opened(*plan("x=2,y=4", "S0,P", "[None, (y, x)]"))
    assert captions(page) == ["source S(0),P(sum)", "after step 1 S(0),S(1)"]
    assert "[0-3] [4-7]" in page.locator(".step:visible").inner_text()
    assert page.locator("tr").nth(2).inner_text().split()[3:6] == ["80", "MiB", "2.9x"]
    page.get_by_role("button", name="2. all_to_all").click()
    assert captions(page) == ["after step 1 S(0),S(1)", "after step 2 [None, (y, x)]"]
    tips = page.locator("div[data-step]:visible title").all_text_contents()
    expected = [f"{rank} to {rank ^ 4}: 4 MiB" for rank in range(8)]
    assert [tip for tip in tips if not tip.endswith(" 0 B")] == expected
    page.keyboard.press("ArrowLeft")
    assert captions(page)[0].startswith("source") and page.url.endswith("#step=1&rank=0")
    assert page.locator(":focus").inner_text() == "1. reduce_scatter"


def test_the_rank_box(opened):
    page = opened(*plan("x=2,y=4", "S0,P", "[None, (y, x)]"))
    box = page.get_by_label("Rank", exact=True)
    box.fill("5")
    page.keyboard.press("ArrowRight")
    page.keyboard.press("ArrowUp")
    assert page.url.endswith("#step=2&rank=6")
    for wrong in ("-1", "1.5", "1e0"):
        box.fill(wrong)
        assert box.input_value() == "6" and page.inner_text("#who") == "What rank 6 does"
    box.fill("")
    box.blur()
    assert box.input_value() == "6"


def test_what_is_left_out_can_be_opened(opened):
    page = opened(*plan("x=12,y=2", "R,S(0,block=256)", "R,R"))
    assert "[22,23]" not in page.inner_text(".step")
    page.get_by_text("and 4 more").click()
    assert "[16,17] [18,19] [20,21] [22,23]" in page.inner_text(".step")
    page.get_by_text("all 8 runs").click()
    runs = ", ".join(f"{start}:{start + 256}" for start in range(0, 4096, 512))
    assert f"[({runs}), 0:4096]" in page.inner_text("#holdings")


def test_a_run_of_sizes_is_written_once(opened):
    sizes = "/".join(["400"] * 125 + ["257", "0", "0"])
    problem = "plan --mesh x=128 --shape 50257,4096 --dst S1 --topology h100"
    page = opened(*problem.split(), "--src", f"S0; split=balanced; sizes=0:{sizes}")
    assert captions(page)[0].endswith("sizes=0:400*125/257/0/0")


def test_a_rank_that_the_first_slice_leaves_out(opened):
    problem = "plan --mesh x=3 --dst-mesh y=2,z=2@2-5 --shape 10,7,3 --src S0 --dst S1,S2"
    page = opened(*problem.split(), address="#rank=5")
    rows = [row.split("\t") for row in page.locator("#holdings tr").all_inner_texts()]
    assert rows == [
        ["source", "not in this mesh", "-"],
        ["after step 1", "[0:10, 4:7, 2:3]", "10x3x1"],
    ]
    received = ["rank 0: 48 B", "rank 1: 48 B", "rank 2: 24 B"]
    assert page.locator("#receives li").all_inner_texts() == received

    def shown(what):
        return page.locator("figure").last.locator(what).all_text_contents()

    assert shown("g text") == ["3", "5"] and shown("svg > text") == ["0", "10", "0", "4", "7"]
    page.get_by_label("Index in dim 2").fill("0")
    assert shown("g text") == ["2", "4"]
    page.locator("select").first.select_option("2")
    assert shown("g text") == ["2", "4", "3", "5"]
    page.locator("figure").last.locator("g").nth(1).click()
    assert page.url.endswith("#step=1&rank=4&dims=2,1&at=2:0")
    page.reload()
    assert page.inner_text("#who") == "What rank 4 does" and len(shown("g text")) == 4
    page.get_by_label("Rank", exact=True).fill("9")
    assert "takes no part" in page.inner_text("#who")


def test_every_ranks_regions_and_peers_are_those_of_the_plan(browser):
    page = browser.new_page()
    ask = """ranks => ranks.map(rank => [
      stages.map(s => s.position(rank) < 0 ? null : s.region(s.position(rank))),
      data.steps.map((_, step) => peersOf(step, rank))])"""
    faults, rules = [], Counter()
    page.on("pageerror", faults.append)
    for seed in range(60):
        rng = random.Random(seed)
        plan = plan_reshard(
            *stress.problem(rng), topology=rng.choice([None, problems.topology(rng)])
        )
        page.goto("about:blank")
        page.set_content(plan_page(plan))
        rules.update(page.evaluate("data.steps.map(step => step.rule)"))
        moved = Counter()
        for step, sender, receiver, region, _ in plan.transfers():
            size = math.prod(sum(b - a for a, b in runs) for runs in region)
            moved[step, sender, receiver] += size * plan.src.dtype.itemsize
        for rank, (regions, peers) in zip(plan.rank_ids, page.evaluate(ask, plan.rank_ids)):
            for layout, region in zip(plan.layouts, regions):
                coords = oracle.coordinates(layout.mesh).get(rank)
                found = region and [[i for run in runs for i in range(*run)] for runs in region]
                assert found == (
                    None if coords is None else [*map(list, oracle.indices(layout, coords))]
                ), seed
            for step, (sent, received) in enumerate(peers):
                ours = [(ends, size) for (at, *ends), size in sorted(moved.items()) if at == step]
                assert sent == [[to, size] for (by, to), size in ours if by == rank], seed
                assert received == [[by, size] for (by, to), size in ours if to == rank], seed
    assert not faults and set(rules) == {"local", "overlaps", "shares", "exchange", "listed"}


def test_the_page_compares_time_as_the_terminal_does(opened, capsys):
    problem = "plan --mesh x=4,y=8 --shape 64,64 --src P,P --dst R,R --topology h100 --compare"
    page = opened(*problem.split())
    printed = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    rows = page.locator("table").first.locator("tr").all_inner_texts()
    assert len(rows) == 4 and all(" ".join(row.split()) in printed for row in rows)
    assert "minimises estimated time" in page.inner_text("body")
    first = next(line for line in printed if line.startswith("1 "))
    assert page.inner_text(".step b").endswith(f"estimated {' '.join(first.split()[-2:])}")


def test_a_permute_lists_its_pairs_and_an_unproven_floor_is_no_zero(opened):
    page = opened(*plan("x=2,y=2", "S0,S1", "S1,S0"))
    assert "1 to 2, 2 to 1" in page.locator(".step").inner_text()
    page = opened(*plan("x=2,y=2", "S0,S1", "P,S0"))
    assert "no floor is proven" in page.inner_text("dl") and "0 B" not in page.inner_text("dl")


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
    page = opened(*plan(*problem, "--ops", "regular"), address="#rank=777")
    for figure in page.locator("figure").all():
        labels = figure.locator("g text").all_text_contents()
        assert all(labels) and any("777" in label for label in labels)


def test_any_rank_of_a_very_large_mesh(opened):
    page = opened(*plan("x=256,y=256", "S0,P", "S0,S1"), address="#rank=65535")
    assert "[4080:4096, 4080:4096]" in page.inner_text("#holdings")
    assert page.locator("#sends li").all_inner_texts() == ["ranks 65280-65534: 1 KiB each"]


def test_axis_names_stay_text(opened):
    mesh = ProcessMesh.from_shape({HOSTILE: 2, "y": 2})
    page = opened(*plan(mesh, "S0,P", "[None, (1, 0)]"))
    page.keyboard.press("ArrowRight")
    assert HOSTILE in page.inner_text("body") and page.locator("img").count() == 0


def test_the_audit_of_a_step(opened):
    import jax
    import jax.numpy as jnp
    from jax.sharding import PartitionSpec as P

    jax.config.update("jax_num_cpu_devices", 4)

    def loss(table, tokens):
        return jax.nn.log_softmax(table[tokens] @ table.T).mean()

    specs = P(None, "fsdp"), P("fsdp")
    shapes = jax.ShapeDtypeStruct((512, 32), "float32"), jnp.zeros((8, 128), "int32")
    pins = {"in_specs": specs, "out_specs": specs[0], "max_compiles": 3}
    report = audit(
        jax.grad(loss), *shapes, mesh=jax.sharding.Mesh(jax.devices(), ("fsdp",)), **pins
    )
    page = opened(html=report.to_html())
    assert page.locator("pre").all_inner_texts() == [each.code for each in report.constraints] != []
    assert page.inner_text("main").split() == str(report).split()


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
    shapes = {f"layers.{i}.weight": [4096, 1024 + i % 4] for i in range(40)} | {
        HOSTILE: [65536, 1024]
    }
    files = {
        "model.json": {name: {"shape": shape, "dtype": "bf16"} for name, shape in shapes.items()},
        "a.json": {"mesh": f"x={ranks // 4}", "tensors": {"*": "S(0)"}},
        "b.json": {"mesh": f"x=2,y={ranks // 2}", "tensors": {"*": "R,S(1)"}},
    }
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    model, src, dst = (tmp_path / name for name in files)
    page = opened("model", model, "--src", src, "--dst", dst, "--top", 3)
    assert page.locator("svg rect").count() == 2 * min(ranks, 256)
    assert page.locator("#busiest").count() == 1 and page.locator("img").count() == 0
    assert f"{src} on mesh x={ranks // 4}" in page.inner_text("dl") and model.name in page.title()
    assert [row[:2] for row in last_table(page)] == [
        [HOSTILE, "1"],
        ["layers.{3, 7, 11, 15, 19, 23, 27, 31, ...}.weight", "10"],
        ["layers.{2, 6, 10, 14, 18, 22, 26, 30, ...}.weight", "10"],
    ]


def test_the_readmes_model(opened, tmp_path):
    config = {"model_type": "llama", "vocab_size": 99, "hidden_size": 64, "intermediate_size": 96}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 32}
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    page = opened("model", path, "--src", "megatron:pp=2,tp=2", "--dst", "vllm:tp=4@4-7")
    assert "pp=0-1" in page.inner_text("body")


def last_table(page):
    rows = page.locator("table").last.locator("tbody tr").all_inner_texts()
    return [row.split("\t") for row in rows]


def test_a_70b_llama_names_every_tensor_stage_and_busiest_rank(opened, tmp_path):
    config = {"model_type": "llama", "torch_dtype": "bfloat16", "vocab_size": 128256}
    config |= {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    config |= {"num_attention_heads": 64, "num_key_value_heads": 8}
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    page = opened("model", path, "--src", "auto:pp=4,tp=8", "--dst", "auto:tp=8@32-39")
    assert "(ranks 32-39)" in page.inner_text("dl")
    rows = {row[0]: row[1:5] for row in last_table(page)}
    both = "model.layers.{0-79}.mlp.gate_proj.weight\nmodel.layers.{0-79}.mlp.up_proj.weight"
    assert rows[both] == [
        "160",
        "bfloat16[28672, 8192]",
        "R,S(0) over dp,tp at pp=0-3",
        "R,S(0) over dp,tp",
    ]
