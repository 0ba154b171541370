"""From a model's name to local files."""

from modelyard.hub.repository import LocalFolder, Repository
from modelyard.hub.sources import open_repository

__all__ = ["LocalFolder", "Repository", "open_repository"]
