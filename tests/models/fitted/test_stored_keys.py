from dataclasses import dataclass, fields

import numpy as np
import pytest

from medswarm.models import fitted
from medswarm.models.fitted import Fitted, Linear, Mixture, base
from medswarm.storage.state import load_state, save_state

# The keys of released model files, in constructor order. Changing one requires a migration.
STORED_KEYS = {
    "additive-splines": "knots output",
    "extreme-machines": "weights centres gamma output",
    "gaussian-process": "rows variance gamma residuals roots",
    "geometric-mixture": "names weights models",
    "kernel-machine": "centres gamma output",
    "linear": "weights offsets",
    "linear-predictor": "weights offsets",
    "mixture": "names shares parts",
    "neighbor-mean": "rows targets count",
    "neighbours": "rows labels classes count",
    "oblivious-trees": "features thresholds leaf_values biases",
    "perceptron": "weights offsets feedback sigmoids",
    "perceptron-predictor": "weights biases feedback",
    "piecewise-linear": "knots slopes next_model",
    "projection": "mean scale axes then",
    "questions": "outputs parts",
    "rescaled": "model offset scale",
    "reweighed": "part counts",
    "trees": "roots features thresholds children voted votes offsets depth boosted",
}
BUILTIN_MODELS = {
    kind: model_class
    for kind, model_class in base._CLASS_BY_KIND.items()
    if model_class.__module__.startswith(fitted.__name__)
}


def test_every_builtin_kind_has_pinned_keys():
    assert BUILTIN_MODELS.keys() == STORED_KEYS.keys()


@pytest.mark.parametrize("kind", STORED_KEYS)
def test_builtin_model_stores_and_loads_the_pinned_keys(kind):
    model_class, keys = BUILTIN_MODELS[kind], STORED_KEYS[kind].split()
    expected = {"kind": kind} | {key: index for index, key in enumerate(keys)}
    model = model_class(*range(len(keys)))
    assert model.to_state() == expected
    assert vars(Fitted.from_state(expected)) == vars(model)
    assert [field.metadata.get("key") for field in fields(model_class)] == keys


def test_custom_subclass_is_stored_under_its_field_names(monkeypatch, tmp_path):
    monkeypatch.setattr(base, "_CLASS_BY_KIND", dict(base._CLASS_BY_KIND))

    @dataclass(eq=False)
    class TemperatureScaled(Fitted):
        kind = "temperature-scaled"

        temperature: float
        model: Fitted

        def forward(self, values, xp):
            return self.model.forward(values / self.temperature, xp)

    mixture = Mixture(["linear"], [1.0], [Linear(np.eye(2), np.zeros(2))])
    model = TemperatureScaled(2.0, mixture)
    assert list(model.to_state()) == ["kind", "temperature", "model"]
    save_state(tmp_path / "model", model.to_state())
    loaded_model = Fitted.from_state(load_state(tmp_path / "model"))
    np.testing.assert_array_equal(
        loaded_model.predict_proba(np.eye(2)), model.predict_proba(np.eye(2))
    )
