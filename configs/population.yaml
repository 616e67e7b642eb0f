# The DLFM paper's own search, here with the simulator's columns: OFFSET without linear terms, its AdaGrad,
# a budget on entries alone, and a population that is judged every three hours.
#   dlfm simulate --rows 1000000 --out simulated.csv
#   dlfm train configs/population.yaml --out runs/population
data:
  train: simulated.csv
  ad: [ad, campaign, advertiser]
  time: timestamp
  ignore: [bid]
model:
  linear: false
optimizer:
  name: offset_adagrad
search:
  strategy: population
  cycle: 3h
  entries_only: true
