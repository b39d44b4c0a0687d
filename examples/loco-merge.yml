# A GitHub Actions workflow that merges a run from a runner with an empty disk.
name: loco-merge

on:
  schedule:
    - cron: "*/10 * * * *"
  workflow_dispatch:

concurrency: loco-merge # overlapping merges are safe, but one of them is wasted

jobs:
  merge:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
      AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
      RUN_URL: ${{ vars.RUN_URL }}
      PULSE_GIT_URL: ${{ vars.PULSE_GIT_URL }}
    steps:
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install "pulse-delta[s3] @ git+$PULSE_GIT_URL"
      - run: pulse loco-merge "$RUN_URL"
