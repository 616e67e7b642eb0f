# The FTRFL paper's baseline: the model and the data of ftrfl.yaml, trained by SGD.
#   dlfm train configs/fm_sgd.yaml data.train=clicks.csv --out runs/fm_sgd
data:
  hash_bits: 22
  split: [0.8, 0.2]
model:
  kind: fm
  k: 20
  bias: false
  linear: false
optimizer:
  name: sgd
train:
  patience: 1
