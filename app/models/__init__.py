"""Built-in models, reached only through `_target_`."""
