# One pass over MovieLens-1M in time order, with the columns that docs/benchmarks.md describes.
#   dlfm train configs/movielens.yaml data.train=stream.csv --out runs/movielens
data:
  ad: [movie, release_year, genres]
  multi: [genres]
  time: timestamp
search:
  budget: 0.5
train:
  keep_predictions: true
