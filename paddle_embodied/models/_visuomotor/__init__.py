"""What ACT and Diffusion Policy share: small policies of one robot, which see through a ResNet and read no text."""
