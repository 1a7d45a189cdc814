"""Built-in callbacks, reached only through `_target_`."""
