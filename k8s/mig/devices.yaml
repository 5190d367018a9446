# A MIG slice of this profile.
gpus: {mig: 1g.10gb}
deploy:
  name: mig
  k8s: {mig_strategy: mixed} # or single, the GPU Operator's default
