"""The user's data, built from the config and served through the engine's loaders."""
