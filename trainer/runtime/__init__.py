"""A job and the process that runs it: its start, signals, heartbeat, checkpoints, display and failure reports."""
