"""A fitted model with all its preprocessing, which predicts from raw files."""

from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from medswarm.experiment.config.run_config import Config, flatten
from medswarm.experiment.migrations import format_1, format_2
from medswarm.experiment.pipeline.average import STATE_KEY, AveragedClassifier, remove_local_paths
from medswarm.experiment.pipeline.average_fitting import fit_average
from medswarm.experiment.pipeline.detectors import Detectors
from medswarm.experiment.pipeline.factory import build_classifier
from medswarm.experiment.pipeline.fit_context import FitContext
from medswarm.experiment.pipeline.predictor import Classifier
from medswarm.experiment.pipeline.samples import Samples
from medswarm.experiment.runs.held_out import Predictions
from medswarm.experiment.runs.shared_weights import load_model_state, save_model_state
from medswarm.tasks.decision import Decision


def fit_classifier(job: FitContext) -> Classifier:
    if member_contexts := job.split_ensemble("models"):
        return fit_average(job, member_contexts)
    return build_classifier(job.config, job.samples.is_table).fit(job)


def load_classifier(
    config: Config, state: dict[str, Any], logit_count: int, *, is_table: bool
) -> Classifier:
    """Restore the classifier that `config` describes, or an average of classifiers."""
    if STATE_KEY not in state:
        return build_classifier(config, is_table).load_state(state, logit_count)
    load_member = partial(load_classifier, is_table=is_table)
    return AveragedClassifier(config, load_member=load_member).load_state(state, logit_count)


@dataclass
class Model:
    config: Config
    classes: list[str]
    columns: dict[str, str] | None  # a table's feature columns, each "number" or "text"
    channels: int | None  # the channel count of the preprocessed images
    classifier: Classifier
    decision: Decision
    clinical: dict[str, str] | None = None  # like `columns`, for the clinical table
    detectors: Detectors = field(default_factory=Detectors)

    def predict(self, samples: Samples, rows: np.ndarray) -> Predictions:
        """Return the calibrated predictions for `rows` and for their cases."""
        outputs = self.predict_raw_outputs(samples, rows)
        return Predictions.from_raw_outputs(samples, rows, outputs, self.decision)

    def predict_raw_outputs(self, samples: Samples, rows: np.ndarray) -> np.ndarray:
        """Return the outputs of `rows` before calibration."""
        outputs = self.classifier.predict_outputs(samples, rows).astype(np.float64)
        return self.config.task.normalize_outputs(outputs)

    def to_torch(self, for_export: bool = False) -> Any:
        """Return a module that maps images in [0, 1], or features without a network, to outputs."""
        from torch import nn

        from medswarm.models.fitted.torch_adapter import Calibration

        layers = self.classifier.get_export_layers() if for_export else self.classifier.get_layers()
        if self.decision.offsets is not None:
            layers.append(Calibration(self.decision.calibrate))
        return nn.Sequential(*layers).cpu().eval()

    def save(self, path: Path, *weights_paths: Path | None) -> None:
        """Write the model. Tensors that equal those in `weights_paths` become references."""
        state = {
            "config": asdict(remove_local_paths(self.config)),
            "classes": self.classes,
            "columns": self.columns,
            "clinical": self.clinical,
            "channels": self.channels,
            "classifier": self.classifier.to_state(),
            "decision": self.decision.to_state(),
            "detectors": self.detectors.to_state(),
        }
        save_model_state(path, state, [*filter(None, weights_paths)])

    @classmethod
    def load(cls, path: Path, device: str = "auto") -> Self:
        state = load_model_state(path)
        settings = format_2.migrate_settings(flatten(state["config"]))
        config = Config().with_overrides(settings | {"device": device})
        logit_count = config.task.get_logit_count(len(state["classes"]))
        classifier_state = format_1.migrate_classifier(state["classifier"])
        is_table = state["columns"] is not None
        classifier = load_classifier(config, classifier_state, logit_count, is_table=is_table)
        decision = config.task.decision_type.from_state(state["decision"])
        metadata = (state["classes"], state["columns"], state["channels"])
        detectors = Detectors.from_state(state.get("detectors", {}))
        return cls(config, *metadata, classifier, decision, state.get("clinical"), detectors)
