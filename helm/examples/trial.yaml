# On any cluster: no GPU, no download and no storage class. Keys are forgeable, for 2 KiB sectors,
# and they and the jobs go with the pod.
gpu:
  count: 0
resources:
  requests:
    cpu: 500m
  limits:
    memory: 2Gi
keys:
  development: true
  kinds: [window_post, winning_post]
  sectorSizes: [2KiB]
  volume:
    emptyDir: {}
data:
  volume:
    emptyDir: {}
