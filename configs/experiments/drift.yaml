# Recovery after two user fields trade their columns.
#   dlfm reproduce drift --out results
experiment: drift
simulated: # These apply only where no log is given.
  data.ad: [ad, campaign, advertiser]
  data.user: [section, interest, geo, age, gender, hour, browser, referrer]
  fields: [interest, referrer] # By default, the first and the last user field.
rows: 3000000
margin: 0.005
base:
  train.batch_size: 256
  search.cycle: null # So that no run inherits one: each half of the log has 40.
arms:
  DLFM:
    settings: {search.strategy: greedy, search.budget: 0.5}
  DLFM with decay:
    settings: {search.strategy: greedy, search.budget: 0.5, optimizer.half_life: 200000}
  DLFM, then frozen:
    settings: {search.strategy: greedy, search.budget: 0.5}
    later: {search.strategy: none}
  uniform k=2:
    settings: {search.strategy: none, model.k: 2}
