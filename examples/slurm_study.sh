#!/bin/bash
#SBATCH --job-name=mbtl-study
#SBATCH --array=1-4
#SBATCH --time=12:00:00
#SBATCH --requeue
#
# Each job of the array asks for a task, trains and tells, until the budget is spent.
#
#     mbtl study init poles --axis length=0.1:2:8:log --axis force=2:20:8 --budget 12
#     sbatch slurm_study.sh poles python sb3_job.py
#
# Without SLURM, as four local processes:
#
#     for i in 1 2 3 4; do SLURM_ARRAY_TASK_ID=$i bash slurm_study.sh poles python sb3_job.py & done; wait
#
# The trainer is called with TASKS.csv TASK OUT, and writes its returns to OUT.csv. A job that is interrupted gets
# its task again when it is requeued or the array is submitted again. So run one array on a study at a time.
set -euo pipefail

study=$1
shift
mkdir -p "$study/jobs"
failures=0

while ((failures < 3)); do
    task=$(mbtl study ask "$study" --worker "array-$SLURM_ARRAY_TASK_ID") || exit $(($? == 3 ? 0 : 1))
    out="$study/jobs/task-$task"
    if "$@" "$study/tasks.csv" "$task" "$out"; then
        mbtl study tell "$study" "$task" "$out.csv" --policy "$out"
        failures=0
    else
        mbtl study fail "$study" "$task" --retries 1 --reason "the trainer ended with status $?"
        failures=$((failures + 1))
    fi
done
echo "three runs in a row failed; see: mbtl study status $study" >&2
exit 1
