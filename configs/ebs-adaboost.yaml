# AdaBoost tuned by EBS, on a table or on image texture (brain tumour paper).
features:
  method: texture
head:
  name: adaboost
  trees: 100
  depth: 2
  learning_rate: 0.5
search:
  method: ebs
  trials: 12
  folds: 3
  objective: brier
  space:
    head.trees: {low: 25, high: 200, log: true}
    head.depth: {low: 1, high: 4}
    head.learning_rate: {low: 0.05, high: 1.5, log: true}
