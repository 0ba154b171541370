"""One process for each rank, joined by torch.distributed. The process that starts them never imports torch."""

from modelyard.models.backends.ranks.group import Ranks
from modelyard.models.backends.ranks.split_model import SplitModel

__all__ = ["Ranks", "SplitModel"]
