# A model that is incremented every day, here with the simulator's columns. The first day, and then each later one:
#   dlfm train configs/daily.yaml data.train=day1.csv --out runs/day1
#   dlfm train data.train=day2.csv train.init_from=runs/day1 --out runs/day2
data:
  ad: [ad, campaign, advertiser]
  time: timestamp
  ignore: [bid]
  forget_after: 30d
optimizer:
  half_life: 14d
search:
  cycle: 1d
train:
  batch_size: 256
