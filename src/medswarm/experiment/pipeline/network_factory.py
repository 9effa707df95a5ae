"""Creates a config's image network, from a seed or from a stored state."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from medswarm.experiment.config.run_config import Config
from medswarm.models.network.image_network import ImageNetwork, use_seed

_RANDOM_INITIALIZERS = {"uniform_", "normal_", "kaiming_uniform_", "erfinv_"}


class _SkipRandomInitialization(TorchFunctionMode):
    """Fills parameters with zeros, since sampling them takes most of a network's construction."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        tensor = args[0] if args else kwargs.get("tensor")
        if isinstance(tensor, nn.Parameter) and function.__name__ in _RANDOM_INITIALIZERS:
            tensor.detach().zero_()
            return tensor
        return function(*args, **kwargs)


def create_network(
    config: Config, seed: int, channel_count: int, logit_count: int, **options: Any
) -> ImageNetwork:
    """Initialise a network from `seed`. `options` are passed to `ImageNetwork`."""
    options |= {"channels": channel_count, "size": config.data.size, "classes": logit_count}
    with use_seed(seed):
        return ImageNetwork(config.model, **options)


def restore_network(config: Config, state: dict[str, Tensor], logit_count: int) -> ImageNetwork:
    """Rebuild a network from its `state`, in evaluation mode and without a download."""
    mean, std = (state[key].flatten().tolist() for key in ("mean", "deviation"))
    config = replace(config, model=replace(config.model, pretrained=False))
    graph = state.get("backbone.graph")
    options = {"statistics": (mean, std), "graph": graph}
    with _SkipRandomInitialization():
        network = create_network(config, 0, len(mean), logit_count, **options)
    network.load_state_dict(state)
    return network.eval()
