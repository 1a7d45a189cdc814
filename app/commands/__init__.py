"""The commands that are named by a word, such as `diff`. Each has a `main`, for app/cli.py."""
