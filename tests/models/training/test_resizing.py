from types import SimpleNamespace

import numpy as np
import pytest
import torch

from medswarm import ImageDataModule, NetworkModule
from medswarm.models.network.image_network import ImageNetwork, use_seed
from medswarm.models.network.resizing import ResizingSchedule
from medswarm.models.settings import ModelSettings, TrainSettings
from medswarm.models.trainer import fit_module
from medswarm.models.training.scheduler import fit_many
from medswarm.models.training.spec import FitSpec

CPU = torch.device("cpu")


def create_network(size, backbone="test_efficientnet", **model_settings):
    settings = ModelSettings(backbone, **model_settings)
    with use_seed(0):
        return ImageNetwork(settings, channels=1, size=size, classes=2, statistics=([0.5], [0.2]))


def create_schedule(network, **settings):
    return ResizingSchedule(network, TrainSettings(**{"progressive_resizing": True} | settings))


def create_resized_spec(seen_sizes, **spec_options):
    """Return a spec of 4 one-step epochs, which appends (is training, side) to `seen_sizes`."""
    pixels = np.random.default_rng(0).integers(256, size=(6, 1, 200, 200), dtype=np.uint8)
    images = SimpleNamespace(pixels=pixels, colour=False, key="noise")
    data = ImageDataModule(images, np.arange(6) % 2, np.arange(4), np.arange(4, 6))

    def record_size(layer, inputs):
        seen_sizes.append((layer.training, inputs[0].shape[-1]))

    def create_module():
        network = create_network(200)
        network.backbone.conv_stem.register_forward_pre_hook(record_size)
        options = {"epochs": 4, "precision": "fp32", "checkpoint_seconds": 0}
        return NetworkModule(network, TrainSettings(progressive_resizing=True, **options))

    return FitSpec(create_module, data, **spec_options)


@pytest.fixture(scope="module")
def reference_fit():
    seen_sizes = []
    return fit_many([create_resized_spec(seen_sizes)], CPU)[0], seen_sizes


def test_sizes_grow_in_three_stages():
    schedule = create_schedule(create_network(224))
    assert schedule.list_reduced_sizes(20, CPU) == [128] * 5 + [160] * 5 + [192] * 5
    expected_fraction = (128**2 + 160**2 + 192**2 + 224**2) / (4 * 224**2)
    assert schedule.get_pixel_fraction(20, CPU) == pytest.approx(expected_fraction)


def test_last_quarter_and_averaged_epochs_use_the_full_size():
    rng, network = np.random.default_rng(0), create_network(224)
    for _ in range(200):
        network.full_size, epoch_count = rng.integers(32, 600), rng.integers(1, 40)
        average = rng.uniform()
        sizes = create_schedule(network, average=average).list_reduced_sizes(epoch_count, CPU)
        assert len(sizes) <= epoch_count * min(0.75, 1 - average)
        assert sizes == sorted(sizes) and all(128 <= size < network.full_size for size in sizes)


@pytest.mark.parametrize(
    ("network_options", "settings", "device"),
    [
        ({}, {"progressive_resizing": False}, "cpu"),
        ({}, {"early_stopping": 3}, "cpu"),
        ({}, {}, "cuda"),
        ({"backbone": "test_vit"}, {}, "cpu"),
    ],
)
def test_resizing_does_not_apply(network_options, settings, device):
    schedule = create_schedule(create_network(224, **network_options), **settings)
    assert schedule.list_reduced_sizes(20, torch.device(device)) == []
    assert schedule.get_pixel_fraction(20, torch.device(device)) == 1


def test_validation_follows_the_training_size(reference_fit):
    module, seen_sizes = reference_fit
    assert [size for is_training, size in seen_sizes if not is_training] == [128, 128, 160, 200]
    assert {size for is_training, size in seen_sizes if is_training} == {128, 160, 200}
    assert module.network.input_size is None


def test_interrupted_fit_resumes_to_the_same_result(reference_fit, assert_same_training, tmp_path):
    seen_sizes, checkpoint = [], tmp_path / "checkpoint"
    options = {"checkpoint": checkpoint, "should_stop": lambda: seen_sizes[-1] == (True, 160)}
    (stopped_module,) = fit_many([create_resized_spec(seen_sizes, **options)], CPU)
    assert stopped_module.network.input_size is None
    seen_sizes.clear()
    (module,) = fit_many([create_resized_spec(seen_sizes, checkpoint=checkpoint)], CPU)
    assert seen_sizes[0] == (True, 160)
    assert_same_training(module, reference_fit[0])


def test_trainer_uses_the_same_sizes(reference_fit):
    seen_sizes = []
    spec = create_resized_spec(seen_sizes)
    module = spec.create_module()
    fit_module(module, spec.data, epochs=4, device=CPU, settings=module.settings)
    assert seen_sizes == reference_fit[1]
