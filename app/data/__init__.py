"""Built-in data, reached only through `_target_`."""
