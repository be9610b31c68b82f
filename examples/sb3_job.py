"""One job of a study with Stable-Baselines3: train PPO on one task, and score it on all of them.

    python sb3_job.py TASKS.csv TASK OUT [STEPS]     # writes OUT.zip and OUT.csv

It does not import mbtl_jax, so it can live in an environment of its own. The tasks have the axes `length` and
`force`; slurm_study.sh runs it for a whole study.
"""

import csv
import sys

import gymnasium
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor


def make_env(context):
    env = gymnasium.make("CartPole-v1")
    pole = env.unwrapped
    pole.length, pole.force_mag = float(context["length"]), float(context["force"])
    pole.polemass_length = pole.masspole * pole.length  # Gymnasium computes this once, from the old length.
    env.reset(seed=1)
    return Monitor(env)


def main(tasks_file, task, out, steps="100000"):
    with open(tasks_file, newline="", encoding="utf-8") as file:
        tasks = {row["task"]: row for row in csv.DictReader(file)}
    model = PPO("MlpPolicy", make_env(tasks[task]), seed=0, device="cpu").learn(int(steps))
    model.save(f"{out}.zip")
    with open(f"{out}.csv", "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["task", "return"])
        for target, context in tasks.items():
            writer.writerow([target, evaluate_policy(model, make_env(context), n_eval_episodes=3)[0]])


if __name__ == "__main__":
    main(*sys.argv[1:])
