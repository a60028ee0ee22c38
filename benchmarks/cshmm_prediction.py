"""What `tl.predict` does with real cells on the reference's scale, and on others."""

import anndata as ad
import numpy as np
from cshmm_courses import COURSES, read_course
from measuring import print_table

import cshmm_jax as cshmm


def predict_paths(x, reference):
    """Each cell's path, or None if the query is refused."""
    query = ad.AnnData(x.astype(np.float32), var=reference.var[[]])
    try:
        cshmm.tl.predict(query, reference=reference)
    except cshmm.InputError:
        return None
    return query.obs["cshmm_path"].to_numpy(dtype=int)


def measure_predictions(name):
    adata = read_course(name)[0]
    order = np.random.default_rng(0).permutation(adata.n_obs)[:1500]
    reference, query = adata[order[::2]].copy(), adata[order[1::2]]
    cshmm.tl.fit(reference, n_genes=2000)
    x, labels = query.to_df().to_numpy(), query.obs["label"].to_numpy(str)
    refused = [predict_paths(x[labels == label], reference) is None for label in np.unique(labels)]
    row = {"course": name, "cell types refused": f"{sum(refused)} of {len(refused)}"}
    others = {"x 0.69": x * np.log(2), "x 1.44": x / np.log(2)}
    if x.min() >= 0:
        unit = np.log(reference.uns["cshmm"]["normalisation"]["base"])
        others |= {f"total x {c}": np.log1p(c * np.expm1(x * unit)) / unit for c in (0.3, 3)}
    expected = predict_paths(x, reference)
    for scale, values in others.items():
        actual = predict_paths(values, reference)
        row[scale] = "refused" if actual is None else f"{np.mean(actual == expected):.0%}"
    return row


if __name__ == "__main__":
    print_table(
        "Cells on the same path as on the right scale",
        [measure_predictions(name) for name in COURSES],
    )
