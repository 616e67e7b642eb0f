# Criteo's Kaggle set as it is published: tabs, no header. It fits in 12 GB, and an interrupted run resumes.
#   dlfm train configs/criteo.yaml data.train=train.txt --out runs/criteo --resume
#   dlfm predict runs/criteo test.txt --out pctr.csv
data:
  format: criteo
  min_count: 10
model:
  kind: ffm
search:
  budget: 0.5
