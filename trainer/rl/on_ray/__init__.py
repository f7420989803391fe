"""Each role in its own group of Ray workers. The process that runs the stage drives them, and holds no model."""
