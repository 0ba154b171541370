"""The base of pipelines and their builder. A task's own module registers its pipeline."""

from modelyard.config import Options
from modelyard.pipelines.base import Pipeline
from modelyard.pipelines.builder import build_pipeline, pipeline
from modelyard.pipelines.distributed import DistributedPipeline

__all__ = ["DistributedPipeline", "Options", "Pipeline", "build_pipeline", "pipeline"]
