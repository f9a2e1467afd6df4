"""One module for each command. They return data and report progress; only the CLI prints."""
