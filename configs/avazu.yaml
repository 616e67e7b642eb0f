# Avazu's Kaggle set as it is published. `id` is no feature, and `hour` gives the hour of the day and the weekday.
#   dlfm train configs/avazu.yaml data.train=train.gz --out runs/avazu --resume
#   dlfm predict runs/avazu test.gz --keep id --out pctr.csv
data:
  format: avazu
  min_count: 10
model:
  kind: ffm
search:
  budget: 0.5
