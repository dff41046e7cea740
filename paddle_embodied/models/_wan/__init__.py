"""What the families on Wan's video transformer share."""
