name: checks
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  checks:
    # The tests that start Slurm need cgroup v1. Set this variable to such a runner's label.
    runs-on: ${{ vars.CHECKS_RUNNER || 'ubuntu-latest' }}
    timeout-minutes: 90
    container:
      image: python:3.11-bookworm
      # The tests start a Docker engine, whose data cannot lie on another container's overlay.
      options: --privileged
      volumes: ["/mnt/tflaunch-tests:/var/tmp/tflaunch-tests"]
    steps:
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: git config --global --add safe.directory "$PWD" && .ci/run
