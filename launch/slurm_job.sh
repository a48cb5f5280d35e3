#!/usr/bin/env bash
# A Slurm job for an spmd script: sbatch slurm_job.sh script.py [arguments]
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=2
#SBATCH --time=01:00:00
# For GPUs, add `#SBATCH --gpus-per-node=4` above and `export SPMD_DEVICE=cuda` below.
set -euo pipefail

# Load the cluster's MPI module and activate your environment here. `spmd info` shows what is found.
export OMP_NUM_THREADS="$SLURM_CPUS_PER_TASK"
# A wait of half an hour ends the job, rather than using up its time.
export SPMD_TIMEOUT="${SPMD_TIMEOUT:-1800}"

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit python "$@"
