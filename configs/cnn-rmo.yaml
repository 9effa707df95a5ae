# Features of a pretrained CNN, augmented tenfold, under a head trained by RMO (wasp paper).
data:
  size: 256
augment:
  albumentations: standard
  copies: 10
features:
  method: cnn
model:
  backbone: efficientnet_b0.ra_in1k
head:
  name: mlp
  method: rmo
  hidden: []
  loss: log_loss
  budget: 20000
  components: 64
search:
  method: rmo
  trials: 12
  folds: 3
  space:
    head.hidden: [[], [16]]
    head.components: {low: 16, high: 256, log: true}
    head.penalty: {low: 0.01, high: 10, log: true}
