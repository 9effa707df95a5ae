"""Image networks and their training."""

from medswarm.models.network.image_network import ImageNetwork

__all__ = ["ImageNetwork"]
