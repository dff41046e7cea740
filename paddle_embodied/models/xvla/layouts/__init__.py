"""The policy folders of LeRobot and of X-VLA's authors."""
