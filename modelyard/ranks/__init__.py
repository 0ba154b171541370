"""One process for each rank, joined by torch.distributed. The process that starts them never imports torch."""

from modelyard.ranks.group import Ranks

__all__ = ["Ranks"]
