"""Pipelines over the rows of a Ray data set, on one machine or many. It needs the `ray` extra."""

from modelyard.integrations.ray.cluster import start_local

__all__ = ["start_local"]
