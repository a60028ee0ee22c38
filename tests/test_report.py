"""The HTML reports of both packages, as text and in a real browser."""

import shutil
from pathlib import Path

import anndata as ad
import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import cshmm_jax as cshmm
import storm_jax as storm

STORED_DIRECTORY = Path(__file__).parent / "stored"
MARKUP = '</script><img src="x" onerror="alert(1)"> $$a$$ {{ 7*7 }}'
READ_DISPLAYED_POINTS = """index => [...Bokeh.documents[index].all_models]
    .filter(model => model.type === "GlyphRenderer" && model.glyph.type === "Scatter")
    .map(model => [...model.data_source.data.y])"""


@pytest.fixture(scope="module")
def fitted_cells():
    adata = storm.datasets.simulate("stationary", n_cells=400, n_genes=60)
    adata.var_names = [MARKUP, *adata.var_names[1:]]
    options = {"method": "steady_state", "efficiency": 1, "lag": 0, "background": 0, "dropout": 0}
    storm.tl.fit(adata, duration="duration", **options)
    return adata


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def open_report(browser):
    """Open a file, and afterwards check that it caused no error, dialog or network request."""
    page, problems = browser.new_page(), []
    page.on("console", lambda x: x.type in ("error", "warning") and problems.append(x.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda x: x.url.startswith(("file:", "data:")) or problems.append(x.url))
    expect.set_options(timeout=60_000)

    def open_path(path):
        page.goto(path.as_uri())
        page.wait_for_function(
            "() => Bokeh.documents.length && Bokeh.documents.every(x => x.is_idle)"
        )
        return page

    yield open_path
    page.close()
    assert problems == []


def get_first_cell(section):
    return section.locator(".slick-row[style='top:0px']").locator(".l0")


def test_report_states_the_results_and_escapes_names(fitted_cells, tmp_path):
    storm.write_report(fitted_cells, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    half_lives = fitted_cells.var.query("storm_status == 'ok'")["storm_half_life"]
    assert f"median half-life is {half_lives.median():.3g} h" in page
    assert "The data have 400 cells" in page
    assert "The labeling was taken as known" in page
    assert '<img src="x"' not in page


@pytest.mark.parametrize("name", ["cells.h5ad", "missing/report.html"])
def test_invalid_path_is_refused(fitted_cells, tmp_path, name):
    (tmp_path / "cells.h5ad").write_text("data")
    with pytest.raises(storm.InputError, match="html file in an existing directory"):
        storm.write_report(fitted_cells, tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["data"]


def test_missing_results_are_refused(fitted_cells, tmp_path):
    with pytest.raises(storm.InputError, match=r"Run storm\.tl\.fit"):
        storm.write_report(ad.AnnData(np.ones((2, 2))), tmp_path / "report.html")
    with pytest.raises(storm.InputError, match="velocity to be the result"):
        storm.write_report(fitted_cells, tmp_path / "report.html", velocity=fitted_cells)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_browser_searches_sorts_and_draws_a_gene(fitted_cells, open_report, tmp_path):
    storm.write_report(fitted_cells, tmp_path / "report.html")
    page = open_report(tmp_path / "report.html")
    section, half_lives = page.locator("#section-1"), fitted_cells.var["storm_half_life"]

    header = section.locator(".slick-header-column", has_text="Half-life (h)")
    header.click()
    expect(get_first_cell(section)).to_have_text(half_lives.idxmin())
    header.click()
    expect(get_first_cell(section)).to_have_text(half_lives.idxmax())

    section.get_by_label("Search").fill("ONERROR")
    expect(section.locator(".slick-row")).to_have_count(1)
    get_first_cell(section).click()
    expect(section.locator(".bk-clearfix")).to_have_text(MARKUP)
    new, total = (
        fitted_cells[:, MARKUP].to_df(layer).groupby(fitted_cells.obs["duration"]).sum()[MARKUP]
        for layer in ("new", "total")
    )
    np.testing.assert_allclose(page.evaluate(READ_DISPLAYED_POINTS, 0), [new / total], rtol=0.01)

    page.set_viewport_size({"width": 380, "height": 700})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 380")
    page.emulate_media(media="print")
    expect(section.locator(".printed tr").first).to_be_visible()


@pytest.mark.slow
def test_browser_shows_a_comparison(open_report, tmp_path):
    adata = storm.datasets.simulate("stationary", n_cells=400, n_genes=60)
    adata.obs["condition"] = np.random.default_rng(0).choice(["control", MARKUP], adata.n_obs)
    table = storm.tl.compare(
        adata, groupby="condition", reference="control", duration="duration", steady=True
    )
    storm.write_report(adata, tmp_path / "report.html", comparison=table)
    page = open_report(tmp_path / "report.html")
    expect(page.locator(".finding h3").first).to_have_text(f"{MARKUP} against control")
    expect(page.locator(".finding p").first).to_contain_text("Transcription rises for 0 genes")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fit_1", "fit_2", "time_course_2", "trajectory_2"])
def test_browser_shows_stored_storm_fits(name, open_report, tmp_path):
    adata = ad.read_h5ad(STORED_DIRECTORY / f"storm_{name}.h5ad")
    velocity = None
    if name.startswith("fit"):
        velocity = ad.read_h5ad(STORED_DIRECTORY / f"storm_velocity_{name[-1]}.h5ad")
    storm.write_report(adata, tmp_path / "report.html", velocity)
    page = open_report(tmp_path / "report.html")
    assert get_first_cell(page.locator("#section-1")).inner_text() in adata.var_names
    expect(page.get_by_text("has no test of motion")).to_have_count(int(velocity is not None))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fit_1", "fit_2"])
def test_browser_draws_a_tf(name, open_report, tmp_path):
    adata = ad.read_h5ad(STORED_DIRECTORY / f"cshmm_{name}.h5ad")
    cshmm.write_report(adata, tmp_path / "report.html")
    page = open_report(tmp_path / "report.html")
    section = page.locator("#section-2")
    tf = adata.uns["cshmm"]["tfs"].sort_values("p_value")["tf"].iloc[-1]
    chart = section.locator(".bk-Figure").first
    initial_image = chart.screenshot()
    section.get_by_label("Search").fill(tf)
    section.locator(".slick-cell").get_by_text(tf, exact=True).first.click()
    expect(section.locator(".bk-clearfix")).to_have_text(tf)
    assert chart.screenshot() != initial_image
    expect(page.get_by_text("has no test of whether")).to_be_visible()
