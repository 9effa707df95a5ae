"""The head that blends the pooled head with further candidates, on inner validation."""

from dataclasses import dataclass
from typing import Any

from medswarm.declaration import setting
from medswarm.models.heads.pooled import PooledHead


@dataclass
class PortfolioHead(PooledHead):
    candidates: dict[str, dict[str, Any]] = setting(
        {}, "Further models by name, each as the settings in which it differs from the pooled head."
    )
    per_image: bool = setting(False, "Predict each image alone, and not its case as a whole.")
