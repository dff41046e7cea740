"""The policy folders of LeRobot and of FastWAM's authors."""
