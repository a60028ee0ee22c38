"""The loaders of public data, against a local server."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from mirror import serve_files

import cshmm_jax as cshmm
import storm_jax as storm

TABLE = "Cell\tTime\tLabel\tSox2\nc1\t14\tNA\t1.5\nc2\t16\tAT1\t2.25\n"


@pytest.fixture
def served_file(tmp_path, monkeypatch):
    """The one file that the mirror serves for every loader, and the cache."""
    file, cache = tmp_path / "served_file", tmp_path / "cache"
    names = ["treutlein2014", "Human_TF_targets.txt", "rpe1.h5ad", "sars.tsv.gz"]
    with serve_files(dict.fromkeys(names, file)) as url:
        monkeypatch.setenv("STORM_JAX_MIRROR", url)
        monkeypatch.setenv("STORM_JAX_CACHE", str(cache))
        yield file, cache


def test_a_file_is_downloaded_once_and_again_if_the_copy_is_damaged(served_file):
    file, cache = served_file
    cache.mkdir()
    (cache / "treutlein2014.tsv").touch()
    file.write_text(TABLE)
    assert cshmm.datasets.lung().shape == (2, 1)
    file.unlink()
    assert cshmm.datasets.lung().shape == (2, 1)


@pytest.mark.parametrize("content", ["", "<html>\n<p>Please wait</p>\n</html>", "TF\tGene\nA\tB\n"])
@pytest.mark.parametrize(
    "load",
    [cshmm.datasets.lung, cshmm.datasets.human_targets, storm.datasets.rpe1, storm.datasets.calu3],
)
def test_an_invalid_download_is_not_cached(served_file, load, content):
    file, cache = served_file
    file.write_text(content)
    with pytest.raises(storm.InputError, match="unusable"):
        load()
    assert not list(cache.iterdir())


def test_a_failed_download_names_the_cache_path(served_file):
    with pytest.raises(OSError, match=r"404.*save it as .*rpe1.h5ad"):
        storm.datasets.rpe1()
    assert not list(served_file[1].iterdir())


def test_url_and_cache_options(tmp_path):
    obs = pd.DataFrame({"exp_type": ["Pulse", "Pulse", "Chase"], "time": ["30", "dmso", "60"]})
    storm.write(ad.AnnData(np.ones((3, 2)), obs.rename(index=str)), tmp_path / "a.h5ad")
    with serve_files({"a": tmp_path / "a.h5ad"}) as url:
        adata = storm.datasets.rpe1(url=f"{url}/a", cache=tmp_path)
    assert list(adata.obs["duration"]) == [0.5, 0]
    assert (tmp_path / "rpe1.h5ad").exists()


@pytest.mark.slow
def test_t_cells(mirror, real_data):
    adata = storm.datasets.t_cells()
    expected = ad.read_h5ad(real_data / "labeling/noteseq_tcell_oneshot.h5ad")
    assert adata.shape == expected.shape
    expected = expected[adata.obs_names, adata.var_names]
    assert list(adata.obs["time"]) == list(expected.obs["stim_time_h"])
    assert all((adata.layers[name] != expected.layers[name]).nnz == 0 for name in ("new", "total"))


def test_calu3(mirror):
    adata = storm.datasets.calu3()
    design = adata.obs[["condition", "duration", "replicate"]]
    assert list(design.loc["SARS.2h.B"]) == ["SARS", 2, "B"]
    assert list(design["duration"]) == [0, 1, 2, 2, 3, 4] * 2
    viral_fraction = adata[:, adata.var["viral"]].X.sum(axis=1) / adata.X.sum(axis=1)
    assert viral_fraction[:6].max() < 0.01 < viral_fraction[6:].min()


@pytest.mark.slow
def test_blood_lung_and_targets(mirror, real_data):
    adata, expected = (
        cshmm.datasets.blood(),
        ad.read_h5ad(real_data / "timecourse/blood_weinreb2020.h5ad"),
    )
    assert abs(adata.X - expected.X).max() < 1e-5
    assert adata.obs.to_dict("list") == expected.obs.to_dict("list")
    assert cshmm.datasets.lung().n_obs == 152
    assert len(cshmm.datasets.human_targets()) == 63_438
