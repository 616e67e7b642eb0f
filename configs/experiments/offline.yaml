# The offline lift and the allocation: the DLFM paper's Figure 5 and Table I.
#   dlfm reproduce offline --out results
experiment: offline
simulated: # These apply only where no log is given.
  data.ad: [ad, campaign, advertiser]
  data.user: [section, interest, geo, age, gender, hour, browser, referrer]
  data.section: section
base:
  train.batch_size: 256
arms:
  uniform:
    settings: {search.strategy: none}
  DLFM:
    settings: {search.strategy: greedy}
    each: {search.budget: [1, 0.75]}
