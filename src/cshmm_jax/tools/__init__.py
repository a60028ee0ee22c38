"""AnnData in, columns and tables out."""

from cshmm_jax.regulators.evidence import interaction_p_value
from cshmm_jax.tools.comparison import compare, ordering_accuracy
from cshmm_jax.tools.editing import merge, prune
from cshmm_jax.tools.fitting import fit
from cshmm_jax.tools.genes import (
    branch_genes,
    enrich,
    find_gene_modules,
    get_gene_curves,
    rank_fate_genes,
    route_genes,
)
from cshmm_jax.tools.prediction import predict
from cshmm_jax.tools.record import fitted_model
from cshmm_jax.tools.support import bootstrap
from cshmm_jax.tools.tfs import (
    branch_tfs,
    differential_tfs,
    interaction_test,
    tf_activity,
    tf_pairs,
)

__all__ = [
    "bootstrap",
    "branch_genes",
    "branch_tfs",
    "compare",
    "differential_tfs",
    "enrich",
    "find_gene_modules",
    "fit",
    "fitted_model",
    "get_gene_curves",
    "interaction_p_value",
    "interaction_test",
    "merge",
    "ordering_accuracy",
    "predict",
    "prune",
    "rank_fate_genes",
    "route_genes",
    "tf_activity",
    "tf_pairs",
]
