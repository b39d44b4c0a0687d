# A GitHub Actions workflow that merges a run and publishes its model. Set the four variables and the two secrets.
name: loco-merge

on:
  schedule:
    - cron: "*/10 * * * *" # give the run an --overlap of as many rounds as fit between two starts
  workflow_dispatch:

permissions: {}
concurrency: loco-merge # overlapping merges are safe, but one of them is wasted

jobs:
  merge:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    defaults:
      run:
        shell: bash # which fails if any command of a pipe does
    env:
      RUN_URL: ${{ vars.RUN_URL }}
      STREAM_URL: ${{ vars.STREAM_URL }}
      PULSE_GIT_URL: ${{ vars.PULSE_GIT_URL }}
      PULSE_COMMIT: ${{ vars.PULSE_COMMIT }} # the one that the trainers run
      PULSE_CACHE_DIR: pulse-cache
    steps:
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install "pulse-delta[s3] @ git+${PULSE_GIT_URL:?}@${PULSE_COMMIT:?}"

      # The cache saves downloading a snapshot. It holds the model, so remove both steps from a public repository.
      - uses: actions/cache/restore@v4
        with:
          path: pulse-cache
          key: loco-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: loco-

      - name: Merge
        env:
          AWS_ACCESS_KEY_ID: ${{ secrets.AWS_ACCESS_KEY_ID }}
          AWS_SECRET_ACCESS_KEY: ${{ secrets.AWS_SECRET_ACCESS_KEY }}
        run: |
          status=0
          pulse loco-merge "${RUN_URL:?}" --publish "${STREAM_URL:?}" --fail-if-overdue 2>&1 | tee merge.txt || status=$?
          {
            echo '```'
            cat merge.txt
            pulse log "$RUN_URL" --last 5
            pulse loco-status "$RUN_URL"
            echo '```'
          } >>"$GITHUB_STEP_SUMMARY"
          exit $status

      - uses: actions/cache/save@v4
        if: ${{ !cancelled() }}
        with:
          path: pulse-cache
          key: loco-${{ github.run_id }}-${{ github.run_attempt }}
