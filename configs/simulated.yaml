# OFFSET at half its uniform size, on the simulator's log:
#   dlfm simulate --rows 1000000 --out simulated.csv
#   dlfm train configs/simulated.yaml --out runs/simulated
data:
  train: simulated.csv
  ad: [ad, campaign, advertiser]
  user: [section, interest, geo, age, gender, hour, browser, referrer]
  section: section
  split: [0.9, 0, 0.1]
search:
  budget: 0.5
