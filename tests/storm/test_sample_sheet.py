"""A sample sheet's rows are matched to the correct cells."""

import anndata as ad
import pandas as pd
import pytest

from storm_jax import InputError
from storm_jax.io.sample_sheet import add_sample_sheet


def apply_sheet(directory, text):
    adata = ad.AnnData(
        obs=pd.DataFrame({"sample": ["s1", "s2", "s1"], "file": ["x", "y", "z"]}, ["a", "b", "c"])
    )
    (directory / "sheet.csv").write_text(text)
    add_sample_sheet(adata, directory / "sheet.csv")
    return adata.obs.drop(columns="file")


@pytest.mark.parametrize(
    "text",
    [
        "cell,t\nc,1h\nb,2h\na,1h\n",
        "t,cell\n1h,a\n2h,b\n1h,c\n",
        ",cell,,t\n0,a,,1h\n1,b,,2h\n2,c,,1h\n",
        "name,t\nz,1h\ny,2h\nx,1h\n",
        "# March 2026\n#sample,t\ns2,2h\ns1,1h\n",
    ],
)
def test_rows_are_matched_by_name(tmp_path, text):
    expected = {"sample": ["s1", "s2", "s1"], "t": ["1h", "2h", "1h"]}
    assert apply_sheet(tmp_path, text).to_dict("list") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [("cell,t\na,1\nb,2\n", "lacks 'c'"), ("sample,t\ns1,1\ns2,2\ns1,3\n", "repeated")],
)
def test_missing_and_repeated_rows_are_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        apply_sheet(tmp_path, text)


def test_an_empty_field_is_a_missing_value(tmp_path):
    obs = apply_sheet(tmp_path, "cell,condition\na,KO\nb, \nc,WT\n")
    assert list(obs["condition"].isna()) == [False, True, False]
