"""The base of pipelines, their builder, and what a task's file needs. The tasks are in `tasks`."""

from modelyard.config import Options
from modelyard.pipelines.base import Pipeline
from modelyard.pipelines.builder import build_pipeline, pipeline
from modelyard.pipelines.checks import Check
from modelyard.pipelines.distributed import DistributedPipeline
from modelyard.pipelines.reference import Reference

__all__ = ["Check", "DistributedPipeline", "Options", "Pipeline", "Reference", "build_pipeline", "pipeline"]
