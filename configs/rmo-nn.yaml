# A small network on a table, with its weights trained by RMO (wasp paper).
head:
  name: mlp
  method: rmo
  hidden: [5]
search:
  method: rmo
  trials: 12
  folds: 3
  objective: log_loss
  space:
    head.hidden: [[2], [5], [10]]
    head.penalty: {low: 0.01, high: 1, log: true}
