# The best model for the data: a fine-tuned transformer for images, a blend of heads for tables.
# The network, image size, epochs and augmentation follow by rule from the data and the device.
model:
  dropout: 0.2
train:
  weight_decay: 0.05
  label_smoothing: 0.05
  flips: true
search:
  method: asco
  trials: 12
