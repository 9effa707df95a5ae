# FFI-FRFCM segmentation, Morlet features, and ELMs trained by IWCA-APSO (mammogram paper).
data:
  size: 128
  resize: stretch
features:
  method: morlet
head:
  name: eelm
  method: iwca-apso
search:
  method: iwca-apso
  trials: 20
  folds: 3
  space:
    head.units: {low: 5, high: 60, log: true}
    head.penalty: {low: 1.0e-3, high: 100, log: true}
