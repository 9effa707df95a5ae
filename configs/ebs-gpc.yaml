# A Gaussian process classifier tuned by EBS, on a table or on image texture (brain tumour paper).
features:
  method: texture
head:
  name: gpc
  c: 30
  gamma: 0.5
  search_rows: 600
search:
  method: ebs
  trials: 20
  folds: 3
  objective: brier
  space:
    head.c: {low: 0.3, high: 1000, log: true}
    head.gamma: {low: 0.03, high: 10, log: true}
