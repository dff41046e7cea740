"""LeRobot's policy folders: `config.json`, two pipelines of steps, and the weights."""
