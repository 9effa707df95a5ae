"""Fits one classifier for each member of a context's ensemble, and averages them."""

from medswarm.experiment.pipeline.average import AveragedClassifier
from medswarm.experiment.pipeline.factory import build_classifier
from medswarm.experiment.pipeline.fit_context import FitContext
from medswarm.experiment.pipeline.predictor import Classifier


def fit_average(context: FitContext, member_contexts: list[FitContext]) -> Classifier:
    """Fit one classifier per member. Their network trainings share the device."""
    members = [build_classifier(c.config, context.samples.is_table) for c in member_contexts]

    def fit_member(index: int) -> None:
        members[index] = members[index].fit(member_contexts[index])

    config, indices = context.config, range(len(members))
    runs_under_trainer = config.train.devices > 1 or context.extensions.has_callbacks
    if members[0].trains_network and not runs_under_trainer:
        from medswarm.models.hardware import resolve_network_device
        from medswarm.models.training.scheduler import open_scheduler

        device = resolve_network_device(config.device)
        with open_scheduler(device, config.cluster.concurrent_fits) as scheduler:
            list(scheduler.map(fit_member, indices))
    else:
        for index in indices:
            fit_member(index)
    return AveragedClassifier(config, members, context.member_weights)
