"""One module for each subcommand. It defines `add_arguments` and `run_command`, and its docstring is the help text."""
