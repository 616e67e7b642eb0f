# FM's pairs alone, by FTRL against SGD: the FTRFL paper's Table I. Both tune on the validation rows.
#   dlfm reproduce ftrfl --out results
experiment: ftrfl
simulated: # These apply only where no log is given.
  data.ad: [ad, campaign, advertiser]
  data.user: [section, interest, geo, age, gender, hour, browser, referrer]
base:
  data.hash_bits: 22
  data.split: [0.8, 0.2]
  model.kind: fm
  model.k: 20
  model.bias: false
  model.linear: false
  train.batch_size: 256
  train.patience: 1
arms:
  SGD:
    settings: {optimizer.name: sgd}
    tune: {optimizer.learning_rate: [0.25, 0.5, 1, 2, 4, 8], optimizer.l2: [1, 8]}
  FTRL:
    settings: {optimizer.name: ftrl}
    tune: {optimizer.learning_rate: [0.0625, 0.125, 0.25, 0.5, 1, 2], optimizer.l1: [1, 8]}
