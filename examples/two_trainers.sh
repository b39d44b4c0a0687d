#!/bin/sh
# Two trainers and a merge, as three processes that share only a store: two_trainers.sh URL
set -eu
trainer="$(dirname "$0")/loco_trainer.py"

python "$trainer"
pulse loco-init model.safetensors "$1/run" --trainers a,b --quiet
python "$trainer" "$1/run" a 3 & a=$!
python "$trainer" "$1/run" b 3 & b=$!
for round in 1 2 3; do
    pulse loco-merge "$1/run" --round $round --wait 5m --publish "$1/policy"
done
wait $a
wait $b
pulse loco-status "$1/run"
