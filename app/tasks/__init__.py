"""Built-in tasks, reached only through `_target_`."""
