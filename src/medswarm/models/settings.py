"""Settings of the feature step, the network and its training."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from medswarm.declaration import setting
from medswarm.errors import ConfigError


@dataclass
class FeatureSettings:
    method: Literal["cnn", "texture", "morlet", "morlet-six"] = setting(
        "cnn", "Feature extractor for images. A table needs none."
    )
    finetune: bool = setting(False, "Train the CNN in the fold before taking its features.")
    region: Literal["lesion+image", "lesion", "mask+image", "mask", "image"] = setting(
        "lesion+image", "Where Morlet responses are pooled; mask follows data.mask_source."
    )
    segmentation: str = setting("ffi-frfcm", "Clustering algorithm that segments the lesion.")
    clusters: int = setting(4, "Clusters in the segmentation.", ge=2, le=16)
    lesion: Literal["bright", "dark", "both"] = setting(
        "both", "Whether lesions are bright (mammograms), dark (ultrasound), or either."
    )

    @property
    def needs_mask_pixels(self) -> bool:
        """Whether the extractor reads the masks beside the prepared images."""
        return self.method != "cnn" and self.region.startswith("mask")

    @property
    def handcrafted_options(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "finetune"}


@dataclass
class ModelSettings:
    """The `model.*` settings: the architecture of an image network and its initial weights.

    Args:
        backbone: A timm model name.
        pretrained: Whether to load timm's weights, or the path of a weight file.
        dropout: Dropout probability before the classifier.
        pooling: How a transformer's tokens are reduced to one feature vector.
        depth: Fraction of a transformer's blocks to keep.
        size: Side to which the network resizes its input, if any.
        init: Initialisation scheme of the layers that are not pretrained.
        args: Constructor arguments of the timm model.
        mean: Channel means that normalise pixels in 0..1.
        std: Channel standard deviations for `mean`.

    Example:
        >>> ModelSettings("resnet18", dropout=0.1).pretrained
        False
    """

    backbone: str = setting("semnasnet_100", "Any timm model name. From Python, also an nn.Module.")
    pretrained: bool | str = setting(
        False, "true, false, a file of weights, an earlier run, or a Hugging Face name."
    )
    dropout: float = setting(0.2, "Dropout before the classifier.", ge=0, lt=1)
    pooling: Literal["default", "mean", "attention", "layers"] = setting(
        "default",
        "A transformer's class token, patch mean, attention pooling or (frozen) several layers.",
    )
    depth: float = setting(1.0, "Fraction of a transformer's blocks to keep.", gt=0, le=1)
    size: int | None = setting(
        None, "Side to which the network resizes its input. Unset, it is data.size.", ge=16
    )
    init: Literal["default", "xavier", "kaiming"] = setting(
        "default", "Initialisation of the layers that are not pretrained."
    )
    args: dict[str, Any] = setting({}, "timm's constructor arguments, as {init_values: 1e-5}.")
    mean: list[float] | None = setting(
        None, "Channel means that normalise pixels in 0..1. Unset, the weights' or the fold's."
    )
    std: list[float] | None = setting(None, "Channel standard deviations for model.mean.")

    def __post_init__(self) -> None:
        self.args = {name: _parse_literal(name, value) for name, value in self.args.items()}
        if self.mean is None and self.std is None:
            return
        if not (self.mean and self.std and len(self.mean) == len(self.std)):
            raise ConfigError(
                f"model.mean {self.mean} and model.std {self.std} need the same number of values."
            )
        if not (all(0 <= mean <= 1 for mean in self.mean) and all(0 < sd <= 1 for sd in self.std)):
            raise ConfigError(
                f"model.mean {self.mean} and model.std {self.std} must be for pixels in 0..1, with "
                "every SD above 0. Divide values for 8-bit pixels by 255."
            )


def _parse_literal(name: str, value: Any) -> Any:
    """Parse a value of `model.args`. Flags and YAML files give numbers and booleans as strings."""
    if isinstance(value, list | tuple):
        return [_parse_literal(name, item) for item in value]
    if isinstance(value, dict):
        return {key: _parse_literal(name, item) for key, item in value.items()}
    if isinstance(value, str):
        for parse in (json.loads, float):
            with suppress(ValueError):
                return parse(value.lower())
    elif not isinstance(value, int | float | None):
        raise ConfigError(
            f"{name} in model.args cannot be stored, since it is {value!r}. Build that model in "
            "Python, and give the module as model.backbone."
        )
    return value


@dataclass
class TrainSettings:
    epochs: int = setting(15, "Passes over the training images.", ge=1)
    early_stopping: int | None = setting(
        None, "Stop after this many epochs without a lower inner validation loss.", ge=1
    )
    batch_size: int | None = setting(
        None, "Images per step. Unset, it is 32, or less for a small cohort.", ge=2
    )
    optimizer: Literal["adamw", "adam", "sgd", "rmsprop"] = setting("adamw", "Gradient optimiser.")
    lr: float = setting(1e-3, "Peak learning rate, reached after a tenth of the steps.", gt=0)
    lr_decay: float = setting(0.01, "Fraction of the learning rate left at the end.", gt=0, le=1)
    schedule: Literal["cosine", "exponential"] = setting("cosine", "Shape of that decay.")
    layer_decay: float = setting(
        1.0, "Each layer's learning rate, relative to the next layer's.", gt=0, le=1
    )
    frozen: float = setting(
        0.0, "Fraction of the layers, from the input on, to freeze.", ge=0, le=1
    )
    frozen_mlp: bool = setting(False, "Freeze the weight matrices of a transformer's MLPs.")
    head_rate: float = setting(1.0, "Multiplier of train.lr for the classifier and pooling.", gt=0)
    momentum: float = setting(0.9, "Momentum, or Adam's β₁.", ge=0, lt=1)
    weight_decay: float = setting(1e-4, "Weight decay of kernels and matrices.", ge=0)
    label_smoothing: float = setting(0.0, "Label smoothing of the training loss.", ge=0, lt=1)
    balance: bool = setting(False, "Sample every class equally often.")
    average: float = setting(
        0.0, "Fraction of the epochs, at the end, whose weights are averaged.", ge=0, le=1
    )
    progressive_resizing: bool = setting(
        False, "On a CPU, train MnasNet's or EfficientNet's first epochs on smaller images."
    )
    members: int = setting(1, "Ensemble size: networks to train and average.", ge=1)
    flips: bool = setting(False, "Average each prediction with that of the mirrored image.")
    precision: Literal["auto", "bf16", "fp32"] = setting(
        "auto", "auto is bf16 where the hardware has it."
    )
    compile: Literal["auto"] | bool = setting(
        "auto", "Compile training steps. auto does so on a GPU, for a long run."
    )
    cuda_graphs: bool = setting(True, "Replay training steps as CUDA graphs.")
    devices: int = setting(1, "Processes that share one training through DDP.", ge=1)
    logger: str | None = setting(None, "A Lightning logger: tensorboard, csv, wandb, mlflow.")
    checkpoint_seconds: float = setting(15.0, "Minimum time between two checkpoints.", ge=0)
    minutes: float | None = setting(None, "Time budget of the run, to which auto adapts.", gt=0)
    final: bool = setting(True, "Fit a final model on all the data after cross-validation.")


@dataclass
class SelectSettings:
    method: str | None = setting(None, "Optimiser that selects features, such as ggo.")
    budget: int = setting(1000, "Subsets to evaluate.", ge=1)
    population: int | None = setting(None, "Subsets in a generation.", ge=1)
    score: Literal["smooth", "knn"] = setting(
        "smooth", "Scores a subset by LDA log-loss (smooth) or by 5-NN error."
    )
