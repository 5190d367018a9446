gpus:
  count: 1                  # or device_ids: [0, 2], or name: A100

deploy:
  name: "$name"
  image: $name:latest
  command: $command
  system_packages: [$system_packages]   # installed with apt at each build
  compose:
    build: $dockerfile
    code: .                 # Compose mounts this folder, with its data, over the image's copy of the code
    code_owner: "$user"   # the job runs as this user, so what it writes here is yours
  # slurm: {partition: gpu, time: 4h, apptainer: $name.sif}   # for `tflaunch render slurm`

profiles:
  cpu:
    gpus: none
    deploy: {image: "$name:cpu"}
  cluster:
    deploy:
      image: $name:latest   # push the image, and put its full name here
      # volumes: [{claim: datasets, path: /app/data, read_only: true}, {claim: results, path: /app/outputs}]
