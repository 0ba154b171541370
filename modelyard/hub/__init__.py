"""From a model's name to local files."""

from modelyard.hub.local import LocalFolder
from modelyard.hub.repository import Repository
from modelyard.hub.sources import open_repository

__all__ = ["LocalFolder", "Repository", "open_repository"]
