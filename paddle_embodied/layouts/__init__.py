"""What the readers and writers of other projects' folders share."""
