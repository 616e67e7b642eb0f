# FFM for rows with no meaningful order: shuffle, split, and keep the epoch that validates best.
#   dlfm train configs/ffm_early_stopping.yaml data.train=clicks.csv --out runs/ffm
data:
  split: [0.8, 0.1, 0.1]
model:
  kind: ffm
train:
  shuffle: true
  epochs: 20
