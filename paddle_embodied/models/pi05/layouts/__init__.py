"""The policy folders of LeRobot and openpi."""
