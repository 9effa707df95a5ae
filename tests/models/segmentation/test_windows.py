import numpy as np
import pytest
import torch
from scipy import ndimage

from medswarm.models.segmentation.windows import (
    locate_lesions,
    paste_windows,
    perturb_windows,
    sample_windows,
)


@pytest.mark.parametrize("seed", range(5))
def test_the_window_is_centred_on_the_strongest_component(seed):
    rng, probabilities = np.random.default_rng(seed), np.zeros((64, 64), np.float32)
    (top, left), (height, width) = rng.integers(18, 30, 2), rng.integers(11, 18, 2)
    probabilities[top : top + height, left : left + width] = 0.9
    probabilities[:10, :30], probabilities[60:, 60:] = 0.4, 1  # a larger and a more confident one
    windows, has_lesion = locate_lesions(torch.tensor(np.stack([probabilities, 0 * probabilities])))
    expected_centre = (np.array(ndimage.center_of_mass(probabilities == 0.9)) + 0.5) / 32 - 1
    expected = [*expected_centre[::-1], (max(height, width) - 1) / 32]
    np.testing.assert_allclose(windows[0], expected, atol=1e-6)
    assert has_lesion.tolist() == [True, False]


def test_an_aligned_window_is_a_slice_and_is_pasted_back_there():
    images, windows = torch.arange(256.0).view(1, 1, 16, 16), torch.tensor([[0.5, -0.25, 0.5]])
    crops = sample_windows(images, windows, 8)
    torch.testing.assert_close(crops, images[..., 2:10, 8:])
    expected = torch.full((1, 16, 16), -1.0)
    expected[:, 2:10, 8:] = crops[:, 0]
    maps = paste_windows(torch.full((1, 16, 16), -1.0), crops[:, 0], windows)
    torch.testing.assert_close(maps, expected)


def test_perturbed_windows_stay_inside_the_image():
    values = torch.rand(2, 200, 3, generator=torch.Generator().manual_seed(0))
    windows = perturb_windows(
        values[0] * torch.tensor([2, 2, 1]) - torch.tensor([1, 1, 0]), values[1]
    )
    assert (windows[:, :2].abs() + windows[:, 2:]).max() <= 1 + 1e-6
