"""The same network trainings by medswarm and by its peers: an expert's script, and tuned MONAI.

A contender is built once from a manifest. `train` then runs trainings, and calls `on_epoch` with
the number of images of each finished epoch. It returns the trained networks.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import timm
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim.swa_utils import update_bn

from medswarm.imaging.augmentation.batch_augmentation import DRAWS_PER_IMAGE, augment_batch
from medswarm.imaging.augmentation.settings import AugmentSettings
from medswarm.models.hardware import has_native_bf16, resolve_device

SIZE = 224
DEVICE = resolve_device("auto")
# After fewer steps, the running statistics of batch norm are too stale to predict with.
_MIN_BATCH_NORM_STEPS = 30
EpochCallback = Callable[[int], object]


@dataclass
class Training:
    train_count: int
    validation_count: int = 0
    epochs: int = 20
    batch_size: int = 32
    backbone: str = "semnasnet_100"
    policy: str = "light"
    rows: np.ndarray | None = None  # the training rows, by default all

    def get_rows(self, manifest_row_count: int) -> np.ndarray:
        rows = np.arange(manifest_row_count) if self.rows is None else self.rows
        return np.resize(rows, self.train_count)

    @property
    def steps_per_epoch(self) -> int:
        return round(self.train_count / self.batch_size)

    @property
    def image_count(self) -> int:
        return self.epochs * self.steps_per_epoch * self.batch_size


class Medswarm:
    def __init__(self, manifest: Path, compiled: bool = False, resizing: bool = False) -> None:
        from medswarm.data.loading import load_cohort
        from medswarm.data.prepared import prepare_images
        from medswarm.experiment.config.recipes import load_recipe
        from medswarm.processes import keep_freed_memory

        keep_freed_memory()  # as the command does
        settings = {"data.path": manifest, "model.pretrained": False, "train.compile": compiled}
        settings |= {"data.size": SIZE, "train.progressive_resizing": resizing}
        self.config = load_recipe("mnasnet-asco", settings)
        cohort = load_cohort(self.config.data)
        self.images = prepare_images(cohort, self.config.data)
        self.labels = pd.factorize(cohort.samples["label"], sort=True)[0]

    def train(self, trainings: Sequence[Training], on_epoch: EpochCallback) -> list[nn.Module]:
        from medswarm.models.training.scheduler import fit_many

        specs = [self._create_spec(training, on_epoch) for training in trainings]
        return [module.network for module in fit_many(specs, DEVICE)]

    @torch.inference_mode()
    def predict_logits(self, network: nn.Module, rows: np.ndarray) -> Tensor:
        images = torch.tensor(self.images.pixels[rows], device=DEVICE) / 255
        return network.to(DEVICE).eval()(images)

    def _create_spec(self, training: Training, on_epoch: EpochCallback):
        from medswarm import ImageDataModule, NetworkModule
        from medswarm.models.network import ImageNetwork
        from medswarm.models.training.spec import FitSpec

        class ReportingModule(NetworkModule):
            def record_loss(self, name, loss, epoch):
                if name == "train_loss":
                    on_epoch(training.steps_per_epoch * training.batch_size)
                return super().record_loss(name, loss, epoch)

        def create_module() -> NetworkModule:
            network = ImageNetwork(
                replace(self.config.model, backbone=training.backbone),
                channels=1,
                size=SIZE,
                classes=self.labels.max() + 1,
                statistics=([0.4], [0.2]),
            )
            return ReportingModule(network, replace(self.config.train, epochs=training.epochs))

        rows = training.get_rows(len(self.labels))
        data = ImageDataModule(
            self.images,
            self.labels,
            rows,
            rows[: training.validation_count] if training.validation_count else None,
            batch_size=training.batch_size,
            augment=AugmentSettings(training.policy),
        )
        return FitSpec(create_module, data)


def _normalize(images: Tensor) -> Tensor:
    return ((images - 0.4) / 0.2).to(memory_format=torch.channels_last)


def _shuffle_rows(training: Training, manifest_row_count: int) -> Tensor:
    """Return the rows [steps, B] of one epoch."""
    rows = torch.tensor(training.get_rows(manifest_row_count))
    order = torch.randperm(training.steps_per_epoch * training.batch_size) % len(rows)
    return rows[order].view(training.steps_per_epoch, -1)


def _compute_features(network, images):
    return network.forward_features(images)


class Script:
    """Images on the device, batched augmentation, bf16, channels-last and fused AdamW.

    With `compiled`, the backbone runs under `torch.compile(mode="reduce-overhead")`. The head
    stays outside, so that trainings of one architecture and batch size share a compilation.
    cuDNN's autotuning is off, since a search would pay for it again at each new shape.
    """

    def __init__(self, manifest: Path, compiled: bool = False) -> None:
        torch._dynamo.config.recompile_limit = 64
        rows, clahe = pd.read_csv(manifest), cv2.createCLAHE(2.0)
        files = (cv2.imread(manifest.parent / name, cv2.IMREAD_GRAYSCALE) for name in rows["image"])
        pixels = np.stack([clahe.apply(cv2.resize(image, (SIZE, SIZE))) for image in files])
        self.pixels = torch.tensor(pixels[:, None], device=DEVICE)
        self.labels = torch.tensor(pd.factorize(rows["label"], sort=True)[0], device=DEVICE)
        compile_features = partial(torch.compile, mode="reduce-overhead", dynamic=False)
        self.features = compile_features(_compute_features) if compiled else _compute_features

    def iterate_batches(self, training: Training):
        steps = AugmentSettings(training.policy).steps
        for rows in _shuffle_rows(training, len(self.labels)).to(DEVICE):
            draws = 2 * torch.rand(len(rows), DRAWS_PER_IMAGE, device=DEVICE) - 1
            yield augment_batch(self.pixels[rows] / 255, draws, steps, 1.0), self.labels[rows]

    def train(self, trainings: Sequence[Training], on_epoch: EpochCallback) -> list[nn.Module]:
        return [self._train_model(training, on_epoch) for training in trainings]

    @torch.inference_mode()
    def predict_logits(self, network: nn.Module, rows: np.ndarray) -> Tensor:
        return network.eval()(_normalize(self.pixels[rows] / 255))

    def _train_model(self, training: Training, on_epoch: EpochCallback) -> nn.Module:
        options = {"in_chans": 1, "num_classes": int(self.labels.max()) + 1, "drop_rate": 0.25}
        network = timm.create_model(training.backbone, **options)
        # The initialisation and the peak learning rate are medswarm's, so both learn as fast.
        nn.init.normal_(network.get_classifier().weight, std=0.01)
        for block in network.modules():
            if getattr(block, "has_skip", False):
                norms = [layer for layer in block.children() if isinstance(layer, nn.BatchNorm2d)]
                nn.init.zeros_(norms[-1].weight)
        network.to(DEVICE, memory_format=torch.channels_last)
        optimizer = torch.optim.AdamW(network.parameters(), 4e-3, fused=True)
        step_count = training.epochs * training.steps_per_epoch
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
        autocast = partial(torch.autocast, DEVICE.type, torch.bfloat16, has_native_bf16(DEVICE))
        for _ in range(training.epochs):
            network.train()
            for images, labels in self.iterate_batches(training):
                optimizer.zero_grad()
                with autocast():
                    logits = network.forward_head(self.features(network, _normalize(images)))
                    loss = cross_entropy(logits, labels)
                loss.backward()
                optimizer.step()
                schedule.step()
            if training.validation_count:
                with torch.inference_mode(), autocast():
                    for pixels in self.pixels[: training.validation_count].split(128):
                        network.eval()(_normalize(pixels / 255)).cpu()
            loss.item()
            on_epoch(training.steps_per_epoch * training.batch_size)
        if step_count < _MIN_BATCH_NORM_STEPS:
            batches = self.pixels[training.get_rows(len(self.labels))].split(training.batch_size)
            with autocast():
                update_bn((_normalize(pixels / 255) for pixels in batches), network)
        return network


class Monai(Script):
    """As in MONAI's guide to fast training: CacheDataset and ThreadDataLoader, with no metadata.

    It augments each sample separately, so with a GPU it uses worker processes.
    """

    def __init__(self, manifest: Path) -> None:
        from monai import data, transforms

        super().__init__(manifest)
        data.set_track_meta(False)
        steps = [
            transforms.RandFlipd("image", 0.5, spatial_axis=1),
            transforms.RandAffined(
                "image", (SIZE, SIZE), 1, 0.26, None, (9, 9), (0.12, 0.12), cache_grid=True
            ),
            transforms.RandScaleIntensityd("image", 0.2, 1),
        ]
        pairs = zip(self.pixels.cpu() / 255, self.labels.tolist(), strict=True)
        items = [{"image": image, "label": label} for image, label in pairs]
        dataset = data.CacheDataset(
            items, transforms.Compose(steps), copy_cache=False, progress=False
        )
        workers = {
            "num_workers": min(12, os.cpu_count()),
            "persistent_workers": True,
            "pin_memory": True,
            "multiprocessing_context": "fork",
        }
        self.batch_rows: list[list[int]] = []
        self.loader = data.ThreadDataLoader(
            dataset, batch_sampler=self.batch_rows, **(workers if DEVICE.type == "cuda" else {})
        )

    def iterate_batches(self, training: Training):
        self.batch_rows[:] = _shuffle_rows(training, len(self.labels)).tolist()
        for batch in self.loader:
            yield tuple(batch[name].to(DEVICE, non_blocking=True) for name in ("image", "label"))


IMPLEMENTATIONS = {
    "medswarm": Medswarm,
    "medswarm-compiled": partial(Medswarm, compiled=True),
    "script": Script,
    "script-compiled": partial(Script, compiled=True),
    "monai": Monai,
}
