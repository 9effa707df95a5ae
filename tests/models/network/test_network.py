import copy
import time
from contextlib import nullcontext

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from timm.models._efficientnet_blocks import DepthwiseSeparableConv, InvertedResidual
from torch import nn

from medswarm import CnnRmoModule, EELMClassifier, NetworkModule, RMOClassifier
from medswarm.errors import ConfigError
from medswarm.evaluation.explanation.gradcam import compute_grad_cam, compute_outcome_grad_cam
from medswarm.models.network.image_network import ImageNetwork, NetworkEnsemble, measure_latency
from medswarm.models.network.kernels.depthwise import install_depthwise_kernels
from medswarm.models.network.kernels.fast_layers import use_cpu_kernels
from medswarm.models.network.kernels.mobile_blocks import install_block_kernels
from medswarm.models.network.schedule import get_learning_rate_factor
from medswarm.models.settings import ModelSettings, TrainSettings


def create_network(backbone, classes=3):
    settings = ModelSettings(backbone)
    return ImageNetwork(settings, channels=1, size=32, classes=classes, statistics=([0.5], [0.2]))


@pytest.mark.parametrize("use_bf16", [False, True])
@pytest.mark.parametrize("kernel_size", [3, 5, 7])
@pytest.mark.parametrize("stride", [1, 2])
def test_depthwise_gradients_equal_torch_reference(kernel_size, stride, use_bf16):
    torch.manual_seed(0)
    reference = nn.Conv2d(6, 6, kernel_size, stride, kernel_size // 2, groups=6)
    optimized_model = copy.deepcopy(reference)
    install_depthwise_kernels(optimized_model)
    assert type(optimized_model) is not nn.Conv2d
    for height, width in [(1, 1), (2, 2), (2, 9), (9, 2), (7, 8), (12, 11)]:
        images = torch.randn(3, 6, height, width).to(memory_format=torch.channels_last)
        expected = reference(images.requires_grad_())
        weights = torch.randn_like(expected)
        with torch.autocast("cpu", torch.bfloat16, enabled=use_bf16):
            actual = optimized_model(images).float()
        actual_gradients = torch.autograd.grad(
            actual, [images, *optimized_model.parameters()], weights
        )
        expected_gradients = torch.autograd.grad(
            expected, [images, *reference.parameters()], weights
        )
        for result, target in zip(
            [actual, *actual_gradients], [expected, *expected_gradients], strict=True
        ):
            assert (result - target).abs().max() <= (
                0.03 if use_bf16 else 1e-5
            ) * target.abs().max()


def test_block_kernels_match_timm_outputs_gradients_and_statistics():
    torch.manual_seed(0)
    # A smooth activation, since rounding can flip the sign of a ReLU's input.
    reference = timm.create_model("semnasnet_050", num_classes=3, act_layer=nn.SiLU)
    optimized_model, images = copy.deepcopy(reference), torch.rand(8, 3, 64, 64)
    install_block_kernels(optimized_model)
    assert "_FoldedExpansionConv" in str(optimized_model)
    results = []
    for network in (reference, optimized_model):
        logits = network(images)
        gradients = torch.autograd.grad(logits.square().sum(), list(network.parameters()))
        state = [tensor.flatten() for tensor in network.state_dict().values()]
        flat_gradients = torch.cat([gradient.flatten() for gradient in gradients])
        results.append([logits, flat_gradients, torch.cat(state), network.eval()(images)])
    for expected, actual in zip(*results, strict=True):
        assert (actual - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("use_bf16", [False, True])
@pytest.mark.parametrize(
    ("block_type", "channel_count", "side", "stride"),
    [
        (InvertedResidual, 8, 9, 1),
        (InvertedResidual, 8, 2, 1),  # too few pixels to fold the batch norm
        (InvertedResidual, 40, 14, 2),  # folded only in float32
        (DepthwiseSeparableConv, 8, 9, 1),
    ],
)
def test_relu_block_kernels_match_timm(block_type, channel_count, side, stride, use_bf16):
    torch.manual_seed(0)
    options = {"exp_ratio": 3} if block_type is InvertedResidual else {"pw_act": True}
    reference = block_type(channel_count, channel_count, stride=stride, pad_type="", **options)
    optimized_block = copy.deepcopy(reference)
    images = torch.randn(4, channel_count, side, side).to(memory_format=torch.channels_last)
    output_gradient, results = torch.randn_like(images[..., ::stride, ::stride]), []
    original_gradient = output_gradient.clone()
    with use_cpu_kernels(optimized_block), torch.autocast("cpu", torch.bfloat16, use_bf16):
        assert "_InPlaceRelu" in str(optimized_block)
        for block in (reference, optimized_block):
            output = block(images.requires_grad_()).float()
            with torch.autocast("cpu", enabled=False):
                gradients = torch.autograd.grad(
                    output, [images, *block.parameters()], output_gradient
                )
            results.append([[output], gradients, block.state_dict().values()])
    assert str(optimized_block) == str(reference)
    assert torch.equal(output_gradient, original_gradient)
    for groups in zip(*results, strict=True):
        expected, actual = (torch.cat([tensor.flatten() for tensor in group]) for group in groups)
        assert (actual - expected).norm() < (0.15 if use_bf16 else 1e-4) * expected.norm()


@pytest.mark.parametrize(("width", "millions"), [("050", 0.80), ("100", 2.61)])
def test_mnasnet_has_its_published_size(width, millions):
    count = sum(weights.numel() for weights in create_network(f"semnasnet_{width}").parameters())
    assert count / 1e6 == pytest.approx(millions, abs=0.01)


@pytest.mark.parametrize("schedule", ["cosine", "exponential"])
def test_the_learning_rate_warms_up_and_ends_at_its_decay(schedule):
    settings = TrainSettings(schedule=schedule, lr_decay=0.05)
    factors = [
        get_learning_rate_factor(step, step_count=50, settings=settings) for step in range(50)
    ]
    assert np.argmax(factors) == 4 and factors[4] == 1 and factors[-1] == pytest.approx(0.05)
    assert (np.diff(factors[4:]) < 0).all()


def test_a_network_makes_no_tensor_on_another_device():
    """The meta device computes nothing, but raises on CPU operands as a GPU would."""
    ensemble = NetworkEnsemble([create_network("test_efficientnet")], flips=True).to("meta")
    assert ensemble(torch.empty(2, 1, 32, 32, device="meta")).shape == (2, 3)


def test_grad_cam_peaks_in_the_discriminative_region():
    network = create_network("test_efficientnet", classes=2)
    network.backbone.forward_features = lambda images: nn.functional.avg_pool2d(images, 4)
    network.backbone.forward_head = lambda maps: (
        maps.mean((1, 2, 3))[:, None] * torch.tensor([1.0, -1.0])
    )
    image = torch.full((1, 1, 32, 32), 0.5)
    image[..., :8, 16:24] = 1
    heatmap, _ = compute_grad_cam(NetworkEnsemble([network], flips=False).eval(), image)
    row, column = np.unravel_index(int(heatmap[0].argmax()), (32, 32))
    assert row < 8 and 16 <= column < 24 and heatmap[0, 16:].max() == 0


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("lesion_value", [0, 1])
def test_outcome_grad_cam_peaks_where_the_output_rises_or_falls(sign, lesion_value):
    network = create_network("test_efficientnet", classes=1)
    network.backbone.forward_features = lambda images: nn.functional.avg_pool2d(images, 4) + 9
    network.backbone.forward_head = lambda maps: sign * maps.mean((1, 2, 3))[:, None]
    image = torch.full((1, 1, 32, 32), 0.5)
    image[..., :8, 16:24] = lesion_value
    heatmap, _ = compute_outcome_grad_cam(network.eval(), image)
    row, column = np.unravel_index(int(heatmap[0].argmax()), (32, 32))
    assert row < 8 and 16 <= column < 24 and heatmap[0, 16:].max() == 0


def test_cnn_rmo_module_equals_its_head_fitted_on_extracted_features(quiet_trainer):
    torch.manual_seed(0)
    extractor, labels = create_network("test_efficientnet", classes=0).eval(), torch.arange(40) % 2
    images = (torch.rand(40, 1, 32, 32) + labels[:, None, None, None]) / 2
    head = RMOClassifier(budget=2500, components=4)
    module = CnnRmoModule(extractor, [(images, labels)], head)
    quiet_trainer(module.blocks).fit(module)
    features = extractor(images).detach().numpy()
    expected = head.fit(features, labels.numpy()).predict_proba(features)
    np.testing.assert_allclose(module(images), expected)
    assert (expected.argmax(1) == labels.numpy()).all()


def test_modules_train_under_a_user_defined_trainer(quiet_trainer, tmp_path):
    from medswarm import EELMModule, FeatureDataModule, ImageDataModule
    from medswarm.data.loading import load_cohort
    from medswarm.data.prepared import prepare_images
    from medswarm.data.settings import DataSettings

    torch.manual_seed(0)
    labels = np.arange(60) % 2
    noise = np.random.default_rng(0).normal(size=(60, 32, 32)) * (8 + 30 * labels[:, None, None])
    np.savez(
        tmp_path / "set.npz",
        images=(100 + 40 * labels[:, None, None] + noise).astype(np.uint8),
        labels=labels,
    )
    settings = DataSettings(path=str(tmp_path / "set.npz"), size=32)
    data_args = (
        prepare_images(load_cohort(settings), settings),
        labels,
        np.arange(40),
        np.r_[40:60],
    )

    features = FeatureDataModule(*data_args)
    eelm = EELMModule(features, EELMClassifier(budget=100))
    quiet_trainer(eelm.blocks).fit(eelm)
    images, cnn = ImageDataModule(*data_args), NetworkModule(create_network("test_efficientnet", 2))
    quiet_trainer(20).fit(cnn, datamodule=images)
    for module, data in ((eelm, features), (cnn, images)):
        y_pred = torch.cat(quiet_trainer(1).predict(module, data.val_dataloader())).argmax(1)
        assert (y_pred.numpy() == labels[40:]).mean() >= 0.9


def create_square_batches(count=8):
    generator, labels = torch.Generator().manual_seed(0), torch.arange(10) % 2
    images = 0.3 + 0.1 * torch.randn(count, 10, 1, 32, 32, generator=generator)
    images[..., 8:20, 8:20] += 0.5 * labels[:, None, None, None]
    return [(batch, labels) for batch in images]


def fit_batches(trainer, module, batches):
    trainer.fit(module, torch.utils.data.DataLoader(batches, batch_size=None))


def test_running_and_batch_statistics_agree_after_a_short_training(quiet_trainer):
    torch.manual_seed(0)
    network, batches = create_network("semnasnet_050", 2), create_square_batches()
    fit_batches(quiet_trainer(3), NetworkModule(network, TrainSettings(lr=5e-3)), batches)
    images, labels = map(torch.cat, zip(*batches, strict=True))
    eval_predictions, train_predictions = (
        network.train(mode)(images).argmax(1) for mode in (False, True)
    )
    assert (train_predictions == labels).float().mean() > 0.9 and (
        eval_predictions == train_predictions
    ).float().mean() > 0.9


@pytest.mark.parametrize("backbone", ["semnasnet_050", "test_vit"])
@pytest.mark.parametrize("should_fail", [False, True])
def test_training_restores_the_layers_and_the_random_state(backbone, should_fail, quiet_trainer):
    def describe_structure():
        layers = [
            (type(layer), len(layer._forward_pre_hooks), vars(layer).keys())
            for layer in network.modules()
        ]
        return [(*layer[:2], set(layer[2])) for layer in layers], [
            parameter.requires_grad for parameter in network.parameters()
        ]

    network, batches = create_network(backbone, 2), create_square_batches(2)
    batches[1] = (batches[1][0], batches[1][1] + 5 * should_fail)
    old_structure, state = describe_structure(), torch.get_rng_state()
    loader = torch.utils.data.DataLoader(batches, batch_size=None, generator=torch.Generator())
    with pytest.raises(IndexError) if should_fail else nullcontext():
        quiet_trainer(1).fit(NetworkModule(network, TrainSettings(frozen=0.4)), loader)
    assert describe_structure() == old_structure and torch.equal(torch.get_rng_state(), state)


def test_micro_batches_give_the_same_update_as_the_full_batch(quiet_trainer):
    class MemoryLimitedNetwork(nn.Linear):
        max_batch_size = 10

        def forward(self, images):
            if len(images) > self.max_batch_size:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return super().forward(images.flatten(1))

    full_network, settings = (
        MemoryLimitedNetwork(1024, 2),
        TrainSettings(optimizer="sgd", precision="fp32"),
    )
    limited_network = copy.deepcopy(full_network)
    limited_network.max_batch_size = 3
    modules = [NetworkModule(network, settings) for network in (full_network, limited_network)]
    for module in modules:
        fit_batches(quiet_trainer(2), module, create_square_batches(3))
    assert [module.micro_batch_count for module in modules] == [1, 4]
    torch.testing.assert_close(limited_network.weight, full_network.weight)
    assert modules[1].curves["train_loss"] == pytest.approx(modules[0].curves["train_loss"])


def test_cpu_latency_excludes_descheduled_time():
    class DescheduledNetwork(nn.Identity):
        def forward(self, images):
            time.sleep(0.05)
            return images

    assert measure_latency(DescheduledNetwork(), torch.zeros(1, 4, 4), repeats=3) < 25


def test_pretrained_weights_are_loaded_or_an_error_is_raised(tmp_path):
    reference = timm.create_model("test_resnet")
    save_file(reference.state_dict(), tmp_path / "weights.safetensors")
    settings = ModelSettings("test_resnet", str(tmp_path / "weights.safetensors"))
    network = ImageNetwork(settings, channels=3, size=32, classes=2)
    torch.testing.assert_close(network.backbone.layer1.state_dict(), reference.layer1.state_dict())
    with pytest.raises(ConfigError, match="cannot be downloaded"):
        ImageNetwork(ModelSettings("semnasnet_075", True), channels=3, size=32, classes=2)
