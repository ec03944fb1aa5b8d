"""The subcommands of `shardfuse`."""
