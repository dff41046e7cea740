"""The policy folders of LeRobot and NVIDIA."""
