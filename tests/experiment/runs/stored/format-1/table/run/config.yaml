recipe: ggo-mlp
seed: 0
device: cpu
data:
  path: table.csv
  label: null
  group: null
  site: null
  pattern: null
  group_pattern: null
  labels: null
  positive: null
  ignore: []
  classes: null
  missing: {}
  channels: null
  slices: all
  middle_slices: 3
  series: null
  window: null
  size: 224
  resize: pad
  clahe: 0.0
  crop_to_mask: false
folds:
  count: 2
  repeats: 1
  only:
  - 0
  test_fraction: null
  validation_fraction: null
augment:
  policy: light
  strength: 1.0
  albumentations: null
  copies: 1
features:
  method: cnn
  finetune: false
  region: lesion+image
  segmentation: ffi-frfcm
  clusters: 4
  lesion: both
select:
  method: ggo
  budget: 100
  population: null
  score: smooth
model:
  backbone: semnasnet_100
  pretrained: true
  dropout: 0.2
  init: default
head:
  name: mlp
  balanced: false
  search_rows: null
  method: null
  budget: null
  population: null
  penalty: 0.1
  components: null
  hidden:
  - 5
  trainer: lm
  loss: mse
  steps: 5
  units: 20
  members: 5
  c: 1.0
  gamma: 1.0
  max_rows: 3000
  trees: 100
  depth: null
  leaf_rows: null
  learning_rate: null
  neighbors: 5
train:
  epochs: 15
  batch_size: null
  optimizer: adamw
  lr: 0.001
  lr_decay: 0.01
  schedule: cosine
  momentum: 0.9
  weight_decay: 0.0001
  label_smoothing: 0.0
  balance: false
  members: 1
  flips: false
  precision: auto
  devices: 1
  logger: null
  checkpoint_seconds: 15.0
  final: false
search:
  method: ggo
  trials: 2
  space:
    head.hidden:
    - - 2
    - - 3
    - - 5
    - - 8
    - - 12
    head.penalty:
      low: 0.01
      high: 1.0
      log: true
      integer: false
  objective: log_loss
  folds: 2
  parallel: 1
  stop_early: true
  minutes: null
  latency_weight: 0.0
  parameter_weight: 0.0
  max_latency: null
  max_parameters: null
  latency: null
decision:
  calibrate: false
  sensitivity: null
  specificity: null
cluster:
  workers: 1
  address: null
