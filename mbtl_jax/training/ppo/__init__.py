"""Proximal policy optimization, the built-in algorithm.

`settings` has the hyperparameters, `networks` the actor, the critic and the policy, `rollout` the sampling
and the advantages, and `algorithm` the loss and the update. `asymmetric` adds the inputs that only the
critic reads, and the `kernel_*` modules run PPO on fused GPU kernels.
"""
