# The device tests on a real card. Needs a self-hosted runner with the label "gaudi" and Docker's "habana" runtime,
# and the repository variable GAUDI_IMAGE: Intel's PyTorch image for that machine's driver.
# Pull requests do not trigger it, so that no stranger's code runs on the machine.
name: Gaudi

on:
  workflow_dispatch:
  push:
    branches: [main]

permissions:
  contents: read

concurrency: gaudi

jobs:
  test-hpu:
    if: vars.GAUDI_IMAGE != ''
    runs-on: [self-hosted, gaudi]
    timeout-minutes: 90
    container:
      image: ${{ vars.GAUDI_IMAGE }}
      options: --runtime=habana --ipc=host --cap-add=sys_nice
      env:
        HABANA_VISIBLE_DEVICES: all
    steps:
      - uses: actions/checkout@v4
      - run: make install
      - name: Self-test in both modes
        run: |
          .venv/bin/optimum-gaudi doctor --device hpu --hpu_mode lazy --json > doctor-lazy.json
          .venv/bin/optimum-gaudi doctor --device hpu --hpu_mode eager --json > doctor-eager.json
      - if: ${{ !cancelled() }}
        run: make test-hpu
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: doctor
          path: doctor-*.json
