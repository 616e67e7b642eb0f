# Optuna over three of OFFSET's settings, from the config beside this folder. It needs: pip install optuna
#   dlfm simulate --rows 200000 --out simulated.csv
#   dlfm sweep configs/sweeps/optuna.yaml --out study
base: ../simulated.yaml
optuna:
  optimizer.learning_rate: {low: 0.02, high: 1, log: true}
  optimizer.ad_scale: {low: 0.02, high: 0.5, log: true}
  model.init_spread: {low: 0.05, high: 0.4}
trials: 32
