"""One module a subcommand. They import the heavy libraries only in `run`, so that `--help` is quick."""
