"""What GR00T N1.6 and N1.7 share: everything but the vision tower and the prompt. It is no family itself."""
