#!/bin/bash
# A Longtail study on one Slurm node. At its time limit it stops, returns to the queue, and goes on later.
# With Longtail's environment active:  sbatch slurm.sbatch study.yaml [options of `longtail run`]
# Edit the next four lines, or override them on sbatch's command line.
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-gpu=8
#SBATCH --mem-per-gpu=32G
#SBATCH --time=04:00:00
#
#SBATCH --job-name=longtail
#SBATCH --nodes=1
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120

most_restarts=50

stop_and_requeue() {
    kill -TERM "$run"
    wait "$run"
    if ((${SLURM_RESTART_COUNT:-0} >= most_restarts)); then
        echo "The study is not finished after $most_restarts restarts. Submit it again, with a longer --time."
        exit 3
    fi
    echo "The time limit is near. Returning to the queue."
    scontrol requeue "$SLURM_JOB_ID"
    exit
}

longtail run "$@" &
run=$!
trap stop_and_requeue USR1
wait "$run"
