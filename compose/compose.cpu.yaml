# Edit the spec, not this file. Rendered in this folder by: tflaunch render compose -o compose.cpu.yaml --spec ../app/devices.yaml --profile cpu
services:
  train:
    image: tflaunch:cpu
    build:
      context: ".."
      target: cpu
    environment:
      TFLAUNCH_SPEC_YAML: |
        # replaces devices.yaml
        gpus: none
    volumes: ["outputs:/app/outputs", "cache:/cache"]
    shm_size: "1g"
    stop_grace_period: "60s"
volumes:
  outputs: {}
  cache: {}
