"""What a policy knows of each robot: its settings, its slot, its statistics and its scaling."""
