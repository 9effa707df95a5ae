"""AutoGluon's side of table_race.py, which writes the tables and their folds.

    PEER_PYTHON benchmarks/table_race_autogluon.py WORK_DIRECTORY

AutoGluon needs Python 3.13 or older, so it has its own environment, without Ray:
`pip install autogluon.tabular lightgbm xgboost-cpu catboost`. Tables with stored predictions are
skipped.
"""

import json
import sys
import time
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import catboost  # noqa: F401 - imported here so that the first fit's time excludes it
import lightgbm  # noqa: F401
import pandas as pd
import xgboost  # noqa: F401
from autogluon.tabular import TabularPredictor

# AutoGluon's defaults, except that CatBoost stops after its own default of 1,000 iterations. With
# AutoGluon's 10,000, one fold of the dermatology table takes about five CPU minutes.
HYPERPARAMETERS = {"GBM": {}, "XGB": {}, "CAT": {"iterations": 1000}, "RF": {}, "XT": {}, "LR": {}}
BAG_FOLD_COUNT = 5


def predict_fold(table: pd.DataFrame, is_test: pd.Series) -> pd.DataFrame:
    with TemporaryDirectory() as directory:
        predictor = TabularPredictor("label", eval_metric="log_loss", path=directory, verbosity=0)
        predictor.fit(
            table[~is_test],
            hyperparameters=HYPERPARAMETERS,
            num_bag_folds=BAG_FOLD_COUNT,
            num_stack_levels=0,
            num_cpus=1,
            ag_args_ensemble={"fold_fitting_strategy": "sequential_local"},
            raise_on_model_failure=True,
        )
        return predictor.predict_proba(table[is_test].drop(columns="label"))


def predict_table(directory: Path) -> None:
    table = pd.read_csv(directory / "table.csv", index_col="id", dtype={"label": str})
    folds, start = table.pop("fold"), time.process_time()
    predictions = pd.concat(predict_fold(table, folds == fold) for fold in folds.unique())
    record = {"cpu_seconds": time.process_time() - start, "version": version("autogluon.tabular")}
    predictions.to_csv(directory / "autogluon.csv")
    (directory / "autogluon.json").write_text(json.dumps(record))
    print(directory.name, record, flush=True)


if __name__ == "__main__":
    for path in sorted(Path(sys.argv[1]).glob("*/table.csv")):
        if not path.with_name("autogluon.json").exists():
            predict_table(path.parent)
