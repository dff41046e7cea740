"""The checkpoint folder of DreamZero's authors."""
