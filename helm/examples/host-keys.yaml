# One replica on a node that already has the network's keys, which are checked and never written.
runtimeClassName: nvidia
nodeSelector:
  kubernetes.io/hostname: prover-1
keys:
  init: verify
  readOnly: true
  volume:
    hostPath:
      path: /var/tmp/filecoin-proof-parameters
      type: Directory
