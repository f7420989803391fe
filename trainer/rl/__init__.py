"""The parts of PPO: the sampler, the four roles, experience and the KL controller."""
