# A support vector classifier tuned by EBS, on a table or on image texture (brain tumour paper).
features:
  method: texture
head:
  name: svc
  c: 10
search:
  method: ebs
  trials: 30
  folds: 5
  objective: brier
  space:
    head.c: {low: 0.1, high: 1000, log: true}
    head.gamma: {low: 0.03, high: 10, log: true}
