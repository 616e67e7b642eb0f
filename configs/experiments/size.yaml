# Size against loss. The baselines are tuned, and the searches are at their defaults.
#   dlfm reproduce size --out results
experiment: size
simulated: # These apply only where no log is given.
  data.ad: [ad, campaign, advertiser]
  data.user: [section, interest, geo, age, gender, hour, browser, referrer]
base:
  train.batch_size: 256
arms:
  uniform:
    settings: {search.strategy: none}
    each: {model.k: [4, 2, 1]}
    tune: &steps {optimizer.learning_rate: [0.7, 1, 1.4, 2], optimizer.initial_accumulator: [1, 8]}
  greedy:
    settings: {search.strategy: greedy}
    each: &budgets {search.budget: [1, 0.5, 0.25]}
  population:
    settings: {search.strategy: population}
    each: *budgets
  random:
    settings: {search.strategy: random}
    each: *budgets
  FwFM:
    settings: {model.kind: fwfm}
    each: &lengths {model.k: [8, 16, 32]}
    tune: *steps
  FmFM with PCA:
    settings: {model.kind: fmfm}
    each: *lengths
    tune: *steps
