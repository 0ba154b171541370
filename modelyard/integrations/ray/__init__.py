"""Pipelines over the rows of a Ray data set, on one machine or many. It needs the `ray` extra."""

from modelyard.integrations.ray.cluster import start_local
from modelyard.integrations.ray.pool import map_pipeline

__all__ = ["map_pipeline", "start_local"]
