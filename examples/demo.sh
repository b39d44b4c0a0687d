#!/bin/sh
# diff, apply, push and pull on simulated checkpoints. It needs `pulse`, and that installation's `python`.
set -eu
examples=$(cd "$(dirname "$0")" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export PULSE_CACHE_DIR="$work/cache"

show() {
    printf '\n$ %s\n' "$*"
    "$@"
}
same() {
    show cmp "$1/model.safetensors" "$2/model.safetensors"
    echo "the same, byte for byte"
}

python "$examples/simulated.py" ckpt
show pulse --version
show pulse diff ckpt/step-40 ckpt/step-41 -o 41.pulse
show pulse apply ckpt/step-40 41.pulse -o rebuilt
same ckpt/step-41 rebuilt
for step in 40 41 42; do
    show pulse push ckpt/step-$step stream --step $step
    show pulse pull stream model
done
same ckpt/step-42 model
show pulse log stream
