apiVersion: v2
name: proofd
description: Filecoin's Groth16 proofs on NVIDIA GPUs
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.27.0-0"
annotations:
  license: MIT OR Apache-2.0
