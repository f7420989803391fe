"""What a run does before and after its steps, on every back end."""
