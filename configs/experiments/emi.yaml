# Educated initialisation against training from scratch: the DLFM paper's Figure 7 and Table II.
#   dlfm reproduce emi --out results
experiment: emi
simulated: # These apply only where no log is given.
  data.ad: [ad, campaign, advertiser]
  data.user: [section, interest, geo, age, gender, hour, browser, referrer]
  fields: [geo] # The one that is added. By default, the last user field.
rows: 4000000
margin: 0.005
base:
  train.batch_size: 256
  search.cycle: null # So that no run inherits one: each half of the log has 40.
arms:
  DLFM:
    settings: {search.strategy: greedy}
