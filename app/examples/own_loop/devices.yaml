gpus: 2

profiles:
  workers: # two processes with a GPU each
    gpus: 1
    workers: 2
    strategy: {all_reduce: nccl}
  laptop: # rehearse on two logical CPUs
    gpus: none
    runtime: {cpu_devices: 2}
