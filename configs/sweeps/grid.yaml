# Step size against budget, with two seeds, on the simulator's log:
#   dlfm simulate --rows 200000 --out simulated.csv
#   dlfm sweep configs/sweeps/grid.yaml --out sweep
base:
  data:
    train: simulated.csv
    ad: [ad, campaign, advertiser]
    ignore: [timestamp, bid]
grid:
  optimizer.learning_rate: [0.05, 0.1, 0.2, 0.4]
  search.budget: [0.5, 1]
seeds: [0, 1]
