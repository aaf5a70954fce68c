"""Using a trained machine: features, missing bits and scores."""

from stoqjax.training.inference.mean_field import mean_field

__all__ = ["mean_field"]
