"""Fitted rates and velocity against the simulated truth."""

import numpy as np
import pandas as pd


def score_rates(var, rate="gamma"):
    truth = var[f"true_{rate}"]
    ratio = var[f"storm_{rate}"] / truth
    is_covered = truth.between(var[f"storm_{rate}_low"], var[f"storm_{rate}_high"])
    return {
        "median ratio": ratio.median(),
        "error %": 100 * (ratio - 1).abs().median(),
        "coverage %": 100 * is_covered.mean(),
    }


def score_velocity(velocity, truth):
    """The mean cosine over the cells that move, and the slope of velocity against the truth."""
    norms = np.linalg.norm(velocity, axis=1) * np.linalg.norm(truth, axis=1)
    is_moving = np.linalg.norm(truth, axis=1) > 1e-4
    products = (velocity * truth).sum(axis=1)
    return {
        "cosine": np.mean(products[is_moving] / norms[is_moving]),
        "slope": products.sum() / (truth**2).sum(),
    }


def average_rows(rows, keys):
    return pd.DataFrame(rows).groupby(keys, sort=False).mean().reset_index()
