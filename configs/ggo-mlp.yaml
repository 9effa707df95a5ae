# Features of a table selected by binary GGO, then a network tuned by GGO (lung cancer paper).
select:
  method: ggo
head:
  name: mlp
  trainer: adam
  hidden: [5]
  penalty: 0.1
search:
  method: ggo
  trials: 20
  folds: 5
  objective: log_loss
  space:
    head.hidden: [[2], [3], [5], [8], [12]]
    head.penalty: {low: 0.01, high: 1, log: true}
