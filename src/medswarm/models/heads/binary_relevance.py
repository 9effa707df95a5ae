"""Binary relevance: one binary head per label, or per cut between grades."""

import numpy as np

from medswarm.models.fitted import BinaryRelevance, Fitted, Linear
from medswarm.models.heads.head import Head, TrainingRows
from medswarm.tasks.base import Task
from medswarm.tasks.classification import BinaryOutputTask, sigmoid

# Above this count, a head validates on a sample of the rows, which differs between the outputs.
MAX_OUT_OF_FOLD_ROWS = 10_000
_MIN_ROWS_PER_CLASS = 3  # an output with fewer rows gets a constant model of its prior


def fit_binary_relevance(head: Head, rows: TrainingRows, task: Task, targets: np.ndarray) -> Fitted:
    """Fit `head` to each column of `targets` [N, Q], on the rows where that column is not NaN.

    If `head` provides out-of-fold outputs, `rows` receives their combination.
    """
    assert isinstance(task, BinaryOutputTask)
    models: list[Fitted] = []
    priors = task.compute_prior_logits(targets)
    probabilities = np.where(np.isnan(targets), np.nan, sigmoid(priors, np))
    for index, (column, prior) in enumerate(zip(targets.T, priors, strict=True)):
        is_valid = ~np.isnan(column)
        labels = column[is_valid].astype(np.int64)
        if np.bincount(labels, minlength=2).min() < _MIN_ROWS_PER_CLASS:
            models.append(Linear(np.zeros((rows.values.shape[1], 2)), np.array([0, prior])))
            continue
        values = rows.values if is_valid.all() else rows.values[is_valid]
        groups = None if rows.groups is None else rows.groups[is_valid]
        output_rows = TrainingRows(values, labels, groups, rows.seed, rows.device)
        models.append(head.fit(output_rows))
        if output_rows.out_of_fold_outputs is not None:
            probabilities[is_valid, index] = output_rows.out_of_fold_outputs[:, 1]
    if head.provides_out_of_fold_outputs:
        rows.out_of_fold_outputs = task.combine_binary_outputs(probabilities, np)
    return BinaryRelevance(task.name, models)
