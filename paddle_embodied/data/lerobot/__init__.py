"""LeRobot datasets, from v2.0 to v3.0."""
