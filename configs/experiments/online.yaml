# A simulated online test with second-price auctions: the DLFM paper's Figure 6.
#   dlfm reproduce online --out results
experiment: online
simulated: # These apply only where no log is given.
  data.ad: [ad, campaign, advertiser]
  data.user: [section, interest, geo, age, gender, hour, browser, referrer]
days: 7
requests: 10000 # On each day.
candidates: 50 # The ads that are eligible for a request.
judge: # On a real log, this model of all its rows stands in for the true probabilities.
  model.kind: ffm
  model.k: 8
  search.strategy: none
  train.shuffle: true
  train.epochs: 2
base:
  train.batch_size: 256
arms:
  uniform:
    settings: {search.strategy: none}
  DLFM:
    settings: {search.strategy: greedy, search.budget: 0.75}
