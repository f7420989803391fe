"""`rlhf bench`: PPO's own iteration on random models, timed phase by phase."""
