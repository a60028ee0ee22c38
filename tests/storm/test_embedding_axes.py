"""Coordinates, colours and layout of figures of cells on an embedding."""

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex
from scipy import sparse

import storm_jax as storm
from _storm_common.neighbors import find_neighbors


@pytest.fixture
def vel():
    """Cells on a plane, all moving along its first axis."""
    rng = np.random.default_rng(0)
    position, loadings = rng.uniform(-1, 1, (400, 2)), rng.normal(size=(2, 20))
    indices, distances = find_neighbors(position, 16)
    graph = (distances[:, 1:].ravel(), indices[:, 1:].ravel(), np.arange(401) * 15)
    return ad.AnnData(
        position @ loadings,
        layers={"Ms": position @ loadings, "velocity": np.tile(loadings[0], (400, 1))},
        obsm={"X_diffmap": np.column_stack([np.full(400, 7), position * [1, 2]])},
        obsp={"distances": sparse.csr_matrix(graph, shape=(400, 400))},
    )


def test_a_diffusion_map_is_drawn_without_its_steady_state(vel):
    ax = storm.pl.streamlines(vel, basis="diffmap")
    np.testing.assert_allclose([ax.get_xlim(), ax.get_ylim()], [[-1, 1], [-2, 2]], rtol=0.25)
    steps = np.concatenate([np.diff(line, axis=0) for line in ax.collections[-1].get_segments()])
    assert (steps[:, 0] > 0).mean() > 0.9


@pytest.mark.parametrize("count", [2, 25])
def test_long_legend_labels_preserve_axes_width(vel, count):
    name = "effector memory CD8-positive, alpha-beta T cell, terminally differentiated"
    vel.obs["type"] = [f"{cell % count} {name}" for cell in range(400)]
    ax = storm.pl.streamlines(vel, basis="diffmap", color="type")
    ax.figure.canvas.draw()
    assert ax.bbox.width / ax.figure.dpi > 3.5


def draw_cells(vel, **options):
    """Return the axes, and the colour of each cell in the order of `obs`."""
    ax = storm.pl.streamlines(vel, basis="diffmap", **options)
    ax.figure.canvas.draw()
    points = ax.collections[0]
    rank = vel.obsm["X_diffmap"][:, 1].argsort().argsort()
    rows = points.get_offsets()[:, 0].argsort()[rank]
    return ax, [to_hex(color) for color in points.get_facecolors()[rows]]


def test_streamlines_avoid_gaps_and_outlier_cells(vel):
    x = vel.obsm["X_diffmap"][:, 1]
    x += 0.3 * np.sign(x)
    x[0] = 0
    lines = storm.pl.streamlines(vel, basis="diffmap").collections[-1].get_segments()
    assert np.abs(np.concatenate(lines)[:, 0]).min() > 0.1


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["red", "blue"]),
        ({"palette": ["cyan", "black", "pink"]}, ["cyan", "pink"]),
        ({"palette": {"c": "green"}}, ["lightgrey", "green"]),
        ({"groups": "c"}, ["lightgrey", "blue"]),
    ],
)
def test_categories_keep_scanpys_colours_also_when_one_is_absent(vel, options, expected):
    vel.obs["type"] = pd.Categorical(["a", "c"] * 200, ["a", "b", "c"])
    vel.uns["type_colors"] = np.array(["red", "orange", "blue"])
    assert draw_cells(vel, color="type", **options)[1] == [to_hex(name) for name in expected] * 200
    assert vel.obs["type"].notna().all()


def test_a_gene_or_a_shuffled_series_colours_each_cell_by_its_own_value(vel):
    values = pd.Series(vel.layers["Ms"][:, 3], vel.obs_names)
    expected = [to_hex(color) for color in plt.get_cmap("Reds")((values + 1) / 2)]
    for color in (vel.var_names[3], values[::-1]):
        assert draw_cells(vel, color=color, cmap="Reds", vmin=-1, vmax=1)[1] == expected


def test_labels_on_the_data_replace_the_legend(vel):
    vel.obs["side"] = np.where(vel.obsm["X_diffmap"][:, 1] > 0, "right", "left")
    ax, _ = draw_cells(vel, color="side", legend_loc="on data", size=7)
    assert {t.get_text(): t.get_position()[0] > 0 for t in ax.texts} == {"left": 0, "right": 1}
    assert ax.get_legend() is None
    assert ax.collections[0].get_sizes() == [7]


@pytest.mark.parametrize(
    "options",
    [{"color": "absent"}, {"colour": "x"}, {"legend_loc": "top"}, {"color": "3", "cmap": "x"}],
)
def test_a_mistyped_option_leaves_no_figure(vel, options):
    with pytest.raises(storm.InputError):
        storm.pl.streamlines(vel, basis="diffmap", **options)
    assert not plt.get_fignums()


@pytest.mark.parametrize(("reference", "first"), [("zero", "4"), ("rest", "7")])
def test_velocity_genes_are_ranked_in_each_cluster(vel, reference, first):
    vel.obs["type"] = pd.Categorical(["a", "b", "b", None] * 100)
    vel.var["gene_name"] = "Gene" + vel.var_names
    velocity = np.zeros(vel.shape)
    velocity[:, 4], velocity[::4, 7], velocity[::4, 9] = 3, 2, -1
    vel.layers["Ms"], vel.layers["velocity"] = np.full(vel.shape, 4.0), velocity
    table = storm.tl.rank_velocity_genes(vel, groupby="type", reference=reference)
    group_a = table[table["group"] == "a"].set_index("gene")
    assert group_a.index[[0, -1]].tolist() == [first, "9"]
    assert group_a.loc["7", ["score", "velocity", "expression", "rising"]].tolist() == [1, 2, 4, 1]
    label = storm.pl.velocity_genes(table, n_genes=1).get_xticklabels()[0].get_text()
    assert label == group_a["gene_name"].iloc[0] == f"Gene{first}"
