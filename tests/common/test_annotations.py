"""Gene lookup, group labels and AnnData views."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest

from _storm_common.annotations import (
    build_gene_mask,
    find_gene_index,
    get_gene_symbols,
    load_frame,
    materialize_view,
    read_group_labels,
    replace_columns,
    select_matching_names,
)
from _storm_common.errors import InputError


@pytest.fixture(params=["gene_name", "Symbol", "gene_symbols", "feature_name"])
def adata(request):
    symbols = pd.Categorical(["Fos", None, "Jun", "Jun", "FOS"])
    return ad.AnnData(var=pd.DataFrame({request.param: symbols}, [f"ENS{i}" for i in range(5)]))


def test_a_gene_without_a_symbol_keeps_its_name(adata):
    assert list(get_gene_symbols(adata)) == ["Fos", "ENS1", "Jun", "Jun", "FOS"]


def test_exact_spelling_takes_precedence_among_names_and_symbols(adata):
    assert list(build_gene_mask(adata, ["Fos", "ENS1", "JUN"])) == [True, True, True, True, False]
    assert [find_gene_index(adata, gene) for gene in ("FOS", "Fos", "ENS3")] == [4, 0, 3]


def test_unknown_and_shared_symbols_are_named(adata):
    with pytest.raises(InputError, match="not there: 'Myc'"):
        build_gene_mask(adata, ["Fos", "Myc"])
    with pytest.raises(InputError, match="'ENS2', 'ENS3'"):
        find_gene_index(adata, "Jun")


def test_tables_are_matched_with_the_kind_of_name_that_they_use(adata):
    assert select_matching_names(adata, ["JUN", "MYC"]).equals(get_gene_symbols(adata))
    assert select_matching_names(adata, ["ENS0", "ENS2"]).equals(adata.var_names)


def build_cells(values):
    return ad.AnnData(np.ones((len(values), 1)), pd.DataFrame({"x": values}).rename(index=str))


def test_blank_group_labels_are_missing():
    labels = read_group_labels(build_cells(["b", "", " ", None, "a"]), "x", "groupby")
    assert list(labels.categories) == ["a", "b"]
    assert list(labels.codes) == [1, -1, -1, -1, 0]


@pytest.mark.parametrize("spelling", ["wild type", "Wild type ", "Wildtype"])
def test_group_labels_that_differ_in_case_or_spaces_are_refused(spelling):
    with pytest.raises(InputError, match=f"{spelling!r}.*ambiguous"):
        read_group_labels(build_cells(["Wild type", "KO", spelling]), "x", "groupby")


def test_writing_to_a_view_leaves_its_parent_unchanged():
    parent = build_cells([1, 2, 3])
    first, second = parent[:2], parent[1:]
    assert type(load_frame(first.obs)) is pd.DataFrame
    replace_columns(first, "obs", {"y": [5, 6]}, stale=["x"])
    materialize_view(second)
    second.uns["key"] = 1
    assert first.obs.to_dict("list") == {"y": [5, 6]}
    assert parent.obs.to_dict("list") == {"x": [1, 2, 3]}
    assert not parent.uns
