recipe: mnasnet-asco
seed: 0
device: cpu
data:
  path: data/labels.csv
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
  size: 32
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
  method: null
  budget: 1000
  population: null
  score: smooth
model:
  backbone: test_efficientnet
  pretrained: false
  dropout: 0.25
  init: default
head:
  name: network
  balanced: false
  search_rows: null
  method: null
  budget: null
  population: null
  penalty: null
  components: null
  hidden:
  - 5
  trainer: swarm
  loss: mse
  steps: null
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
  epochs: 20
  batch_size: null
  optimizer: adamw
  lr: 0.0016
  lr_decay: 0.01
  schedule: cosine
  momentum: 0.9
  weight_decay: 0.01
  label_smoothing: 0.0
  balance: true
  members: 1
  flips: false
  precision: auto
  devices: 1
  logger: null
  checkpoint_seconds: 15.0
  final: false
search:
  method: asco
  trials: 2
  space:
    train.lr:
      low: 0.001
      high: 0.01
      log: false
      integer: false
    model.dropout:
    - 0.1
    - 0.3
  objective: log_loss
  folds: 2
  parallel: 1
  stop_early: true
  minutes: null
  latency_weight: 0.0087
  parameter_weight: 0.00042
  max_latency: null
  max_parameters: null
  latency: 2.0
decision:
  calibrate: false
  sensitivity: null
  specificity: null
cluster:
  workers: 1
  address: null
