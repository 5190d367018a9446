# Two pods train one model, and resume after preemption. Both mount the claim, so it must be ReadWriteMany.
gpus: 1
workers: 2
strategy: {all_reduce: nccl} # without it, gradients travel by gRPC, through host memory
checkpoint: {dir: outputs/checkpoints}
deploy:
  name: workers
  volumes: [{claim: results, path: /app/outputs}]
