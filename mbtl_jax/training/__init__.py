"""The algorithm and policy interfaces, PPO, and batched training and cross-evaluation."""
