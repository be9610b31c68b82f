"""PPO with a convolutional network, on MinAtar's Space Invaders with invaders that fire more or less often.

python minatar_convolution.py [DIRECTORY] [STEPS]
"""

import sys

import flax.linen as nn
import jax

import mbtl_jax as mbtl


class Convolutional(nn.Module):
    """From a batch of images to a batch of features. PPO adds the actor's and the critic's last layer."""

    @nn.compact
    def __call__(self, images):
        maps = nn.relu(nn.Conv(8, (3, 3), padding="VALID")(images))
        return nn.relu(nn.Dense(64)(maps.reshape(len(images), -1)))


suite = mbtl.Suite(
    "invaders",
    mbtl.from_gymnax("SpaceInvaders-MinAtar", flatten=False),
    [mbtl.Axis.listed("enemy_shot_interval", [4, 10, 20], whole=True)],
    mbtl.PPO(
        network=Convolutional(), steps=300_000, epochs=2, learning_rate=3e-3, normalise_observations=False
    ),
    budget=1,
    episodes=8,
    held_out=8,
)

if __name__ == "__main__":
    directory = sys.argv[1] if sys.argv[1:] else "runs/invaders"
    run = mbtl.run(suite, directory, steps=int(sys.argv[2]) if sys.argv[2:] else suite.ppo.steps)
    context = {"enemy_shot_interval": 10}
    _, image = suite.env.reset(jax.random.key(0), suite.env.context(**context))
    print(f"Held out {run.values(held_out=True)[-1]:.1f}. First action: {mbtl.deploy(run)(context, image)}.")
