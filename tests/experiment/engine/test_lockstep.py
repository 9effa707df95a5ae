from unittest.mock import patch

from pandas.testing import assert_frame_equal

import medswarm
from medswarm.models.swarm import shared_generations


def test_folds_in_lockstep_predict_what_sequential_folds_predict(quick, tmp_path):
    def tune(fit_count):
        overrides = {"cluster.concurrent_fits": fit_count, "head.budget": 100, "search.trials": 2}
        run_as_members = shared_generations._run_as_members
        with patch.object(shared_generations, "_run_as_members", wraps=run_as_members) as spy:
            run = medswarm.tune("rmo-nn", quick("rmo-nn", overrides), out=tmp_path / str(fit_count))
        return run.predictions, spy.call_count

    (actual, shared_count), (expected, sequential_count) = tune("auto"), tune(1)
    assert shared_count > 0 == sequential_count
    assert_frame_equal(actual, expected, check_exact=True)
