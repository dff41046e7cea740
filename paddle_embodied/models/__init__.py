"""One folder a family. Importing a folder registers its family."""
