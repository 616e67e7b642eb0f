# FTRFL as in its paper: FM's pairs alone, trained by per-coordinate FTRL-Proximal on hashed values.
# The latest fifth of the rows is held out, and training stops once its LogLoss rises.
#   dlfm train configs/ftrfl.yaml data.train=clicks.csv --out runs/ftrfl
data:
  hash_bits: 22
  split: [0.8, 0.2]
model:
  kind: fm
  k: 20
  bias: false
  linear: false
optimizer:
  name: ftrl
train:
  patience: 1
