"""Reinforcement learning: the roles and where they live, and PPO's experience, losses and KL controller."""
