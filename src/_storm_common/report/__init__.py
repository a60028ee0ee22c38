"""A self-contained HTML report: findings, figures, interactive tables and methods."""
