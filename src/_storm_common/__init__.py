"""What `storm_jax` and `cshmm_jax` both need. Nothing here is public."""

__version__ = "0.3.0"
